"use strict";

const byText = new Intl.Collator("en", { numeric: true }).compare;

function sortBy(heading) {
  const body = heading.closest("table").tBodies[0];
  const sign = heading.ariaSort === "ascending" ? -1 : 1;
  for (const other of heading.parentElement.cells) other.ariaSort = null;
  heading.ariaSort = sign > 0 ? "ascending" : "descending";
  const rows = [...body.rows].map((row) => {
    const cell = row.cells[heading.cellIndex];
    return { row, key: cell.dataset.value ?? cell.textContent, numeric: "value" in cell.dataset };
  });
  // An empty cell comes last in either direction.
  rows.sort((a, b) => !a.key - !b.key || sign * (a.numeric ? a.key - b.key : byText(a.key, b.key)));
  body.append(...rows.map(({ row }) => row));
}

function explain(matrix, cell) {
  const row = cell.parentElement;
  const truth = row.querySelector("b");
  const prediction = matrix.querySelectorAll(".heads b")[cell.style.getPropertyValue("--at")];
  for (const name of matrix.querySelectorAll(".pointed")) name.classList.remove("pointed");
  for (const name of [truth, prediction]) name.classList.add("pointed");
  const outcome = cell.matches(".right") ? "right" : `taken for ${prediction.textContent.trim()}`;
  matrix.querySelector("output").textContent =
    `${truth.textContent}: ${cell.textContent} of ${row.dataset.images} ${outcome}`;
}

// Many browsers hide their scroll bars, and a row or a digit that is cut off then leaves no trace.
function showCuts(pane, hint) {
  const [across, down] = [pane.scrollWidth - pane.clientWidth, pane.scrollHeight - pane.clientHeight];
  pane.classList.toggle("cut-right", across - pane.scrollLeft > 1);
  pane.classList.toggle("cut-below", down - pane.scrollTop > 1);
  const more = [across > 1 && "columns →", down > 1 && "rows ↓"].filter(Boolean);
  hint.textContent = more.length ? `Scroll inside the box for more ${more.join(" and ")}` : "";
}

for (const heading of document.querySelectorAll("thead th")) {
  heading.addEventListener("click", () => sortBy(heading));
}
for (const matrix of document.querySelectorAll(".matrix")) {
  for (const kind of ["pointerover", "focusin"]) {
    matrix.addEventListener(kind, ({ target }) => target.matches(".row button") && explain(matrix, target));
  }
}
for (const pane of document.querySelectorAll(".pane")) {
  const hint = Object.assign(document.createElement("p"), { className: "note hint" });
  pane.after(hint);
  const update = () => showCuts(pane, hint);
  pane.addEventListener("scroll", update);
  const sizes = new ResizeObserver(update);
  for (const element of [pane, pane.firstElementChild]) sizes.observe(element);
}
