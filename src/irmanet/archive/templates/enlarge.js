"use strict";

function enlarge(image) {
  const [dialog, figure, caption, close] = ["dialog", "figure", "figcaption", "button"].map((tag) =>
    document.createElement(tag),
  );
  close.textContent = "Close";
  caption.append(close, image.alt);
  figure.append(image.cloneNode(), caption);
  dialog.append(figure);
  dialog.addEventListener("click", () => dialog.close());
  dialog.addEventListener("close", () => dialog.remove());
  document.body.append(dialog);
  dialog.showModal();
}

document.addEventListener("click", ({ target }) => {
  const button = target.closest(".enlarge");
  if (button) enlarge(button.querySelector("img"));
});
