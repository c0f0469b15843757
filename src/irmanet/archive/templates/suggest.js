"use strict";

const table = JSON.parse(document.getElementById("table").textContent);
const fields = [...document.querySelectorAll("input")];
const labels = fields.filter((field) => field.list);
const offered = document.getElementById("labels");
const earlier = [...offered.options].map((option) => option.value);
const typed = () => JSON.stringify(fields.map((field) => field.value));
let saved = typed();

// As irmanet writes a cell: an apostrophe keeps a spreadsheet from running it as a formula.
function cell(text) {
  const isNumber = /^-(0\.\d*[1-9]|[1-9]\d{0,14}(\.\d*[1-9])?)$/.test(text);
  const guarded = !isNumber && /^'*[=+\-@\t\r]/.test(text) ? `'${text}` : text;
  return `"${guarded.replaceAll('"', '""')}"`;
}

function save() {
  for (const { dataset, value } of fields) table.rows[dataset.row][dataset.column] = value.trim();
  const lines = table.rows.map((row) => `${row.map(cell).join(",")}\r\n`);
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob(lines, { type: "text/csv" }));
  link.download = table.name;
  link.click();
  saved = typed();
  count();
  document.getElementById("next").scrollIntoView();
}

const given = () => labels.map((field) => field.value.trim()).filter(Boolean);

function count() {
  const unsaved = typed() === saved ? "" : ", not saved yet";
  document.querySelector("output").textContent = `${given().length} of ${labels.length} labelled${unsaved}`;
}

function offer() {
  const names = [...new Set([...earlier, ...given()])].sort(new Intl.Collator().compare);
  offered.replaceChildren(...names.map((name) => new Option("", name)));
}

document.getElementById("save").addEventListener("click", save);
document.addEventListener("input", count);
document.addEventListener("change", offer);
window.addEventListener("beforeunload", (event) => {
  if (typed() !== saved) event.preventDefault();
});
count();

// The tab keeps what was typed through a reload. This comes last, since a browser may refuse all storage.
JSON.parse(sessionStorage.getItem(table.key) ?? "[]").forEach((value, at) => (fields[at].value = value));
document.addEventListener("input", () => sessionStorage.setItem(table.key, typed()));
count();
offer();
