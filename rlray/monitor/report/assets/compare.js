// Fills the page that compares runs: a table, and charts with one line for each run.

const data = JSON.parse(byId("data").textContent);
const [[, ...names], ...rows] = data.table;
setChildren(byId("table"),
  html("tr", { class: "runs" }, html("th", {}), names.map((name, index) => html("th", {}, swatch(colour(index), name)))),
  rows.map(([label, ...cells]) => html("tr", {}, html("th", {}, label), cells.map((cell) => html("td", {}, cell)))));
setChildren(byId("notes"), data.notes.map((note) => html("p", { class: "note" }, note)));
showCurves(data.curves, () => {}, "By step.");
