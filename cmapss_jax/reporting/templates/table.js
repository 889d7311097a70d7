// Filters, sorts, paginates and exports the rendered rows. It computes no prediction or metric.
const tableBody = getElement("units").tBodies[0];
const headerCells = [...getElement("units").tHead.rows[0].cells];
const tiles = [...getElement("tiles").children];
const units = [...tableBody.rows].map((row, index) => ({ row, index, id: row.cells[0].textContent }));
// The user's choices are kept in the session history, so that they survive a reload. A `sortSign` of 0 is by urgency.
const state = { query: "", tag: "all", sortIndex: 0, sortSign: 0, rowLimit: PAGE_ROW_COUNT, ...history.state };
let matches = units;

const compareNaturally = new Intl.Collator("en", { numeric: true }).compare;
const formatCount = count => count.toLocaleString("en");
const normalizeText = text => text.trim().toLowerCase().replace(/ +/g, " ");

const getTileLabel = tile => tile.lastChild.textContent.replace(/\(.*/, "").trim();
const hasTag = (unit, tag) => tag === "all" || unit.row.classList.contains(tag);

// A row is found by its text cells, each prefixed with its header, and by the words of the tiles that count it.
function getSearchText(unit) {
  const cells = [...unit.row.cells].slice(1).filter(cell => cell.textContent && !cell.classList.contains("number"));
  const cellTexts = cells.map(cell => `${headerCells[cell.cellIndex].textContent} ${cell.textContent}`);
  const labels = tiles.slice(1).filter(tile => hasTag(unit, tile.dataset.tag)).map(getTileLabel);
  return normalizeText([...cellTexts, ...labels.filter(label => !/\d/.test(label))].join("\n"));
}

// Any substring of an ID matches, and "unit ID" selects that unit alone. Other text matches from the start of a word
// ("nc" does not match "since"), and a number matches in full ("in 10" does not match "in 100").
function searchUnits(candidates, query) {
  if (!query) return candidates;
  const idQuery = query.replace(/^unit /, "");
  const namedUnits = candidates.filter(unit => [query, idQuery].includes(normalizeText(unit.id)));
  if (namedUnits.length && idQuery !== query) return namedUnits;
  const prefix = /^\d/.test(query) ? "(?<![\\d.,])" : /^\p{LC}/u.test(query) ? "(?<!\\p{LC})" : "";
  const suffix = /\d$/.test(query) ? "(?![.,]?\\d)" : "";
  const escaped = [...query].map(character => `\\u{${character.codePointAt(0).toString(16)}}`).join("");
  const pattern = new RegExp(prefix + escaped + suffix, "u");
  const isMatch = unit => normalizeText(unit.id).includes(idQuery) || pattern.test(unit.searchText ??= getSearchText(unit));
  return [...new Set([...namedUnits, ...candidates.filter(isMatch)])];
}

// Empty cells sort last in both directions, and ties stay in order of urgency.
function sortUnits(candidates) {
  if (!state.sortSign) return candidates;
  const entries = candidates.map(unit => {
    const cell = unit.row.cells[state.sortIndex];
    return { unit, text: cell.textContent, key: Number(cell.dataset.sortKey) };
  });
  const compareEntries = (a, b) => Number.isNaN(a.key - b.key) ? compareNaturally(a.text, b.text) : a.key - b.key;
  return entries.sort((a, b) => !a.text - !b.text || state.sortSign * compareEntries(a, b)).map(({ unit }) => unit);
}

const saveTableState = () => history.replaceState(state, "");

// Rows beyond `rowLimit` stay in the table, hidden on screen only, so that they are printed.
function updatePagination() {
  matches.forEach((unit, index) => unit.row.classList.toggle("overflow", index >= state.rowLimit));
  const hiddenCount = matches.length - state.rowLimit;
  getElement("more").hidden = hiddenCount <= 0;
  getElement("more").textContent = `Show more (${formatCount(hiddenCount)} to go)`;
}

function renderControls() {
  const direction = state.sortSign > 0 ? "ascending" : "descending";
  const sortCell = state.sortSign ? headerCells[state.sortIndex] : null;
  for (const cell of headerCells) cell.ariaSort = cell === sortCell ? direction : null;
  for (const tile of tiles) tile.ariaPressed = tile.dataset.tag === state.tag;
  getElement("search").value = state.query;

  const clauses = [`${formatCount(matches.length)} of ${formatCount(units.length)} units`];
  if (state.tag !== "all") clauses.push(getTileLabel(tiles.find(tile => tile.dataset.tag === state.tag)));
  if (state.query.trim()) clauses.push(`matching \u201c${state.query.trim()}\u201d`);
  clauses.push(sortCell ? `by ${sortCell.firstChild.firstChild.textContent.trim()}, ${direction}` : "most urgent first");
  getElement("shown").textContent = clauses.join(", ");
}

function updateTable(changes) {
  Object.assign(state, { rowLimit: PAGE_ROW_COUNT }, changes);
  // A page that was rewritten before a reload may lack the saved tile or column.
  if (!tiles.some(tile => tile.dataset.tag === state.tag)) state.tag = "all";
  if (state.sortIndex >= headerCells.length) state.sortSign = 0;
  matches = searchUnits(sortUnits(units.filter(unit => hasTag(unit, state.tag))), normalizeText(state.query));
  tableBody.replaceChildren();
  updatePagination();
  for (const unit of matches) tableBody.append(unit.row);
  getElement("list").scrollTop = 0;
  renderControls();
  saveTableState();
}

// Successive clicks on one header sort ascending, descending, and by urgency again.
function cycleSortOrder(sortIndex) {
  const currentSign = sortIndex === state.sortIndex ? state.sortSign : 0;
  updateTable({ sortIndex, sortSign: { 0: 1, 1: -1, "-1": 0 }[currentSign] });
}

function downloadCsv() {
  const { name, lines: [header, ...lines] } = JSON.parse(getElement("csv").textContent);
  const text = [header, ...matches.map(unit => lines[unit.index]), ""].join("\r\n");
  // Without the byte order mark, Excel decodes non-ASCII characters incorrectly.
  const url = URL.createObjectURL(new Blob(["\ufeff", text], { type: "text/csv" }));
  Object.assign(document.createElement("a"), { href: url, download: name }).click();
}

function showNextPage() {
  const firstNewUnit = matches[state.rowLimit];
  state.rowLimit += PAGE_ROW_COUNT;
  updatePagination();
  saveTableState();
  firstNewUnit.row.querySelector("a").focus();
}

for (const tile of tiles) tile.onclick = () => updateTable({ tag: tile.dataset.tag === state.tag ? "all" : tile.dataset.tag });
for (const cell of headerCells) cell.onclick = () => cycleSortOrder(cell.cellIndex);
getElement("search").oninput = event => updateTable({ query: event.target.value });
getElement("save").onclick = downloadCsv;
getElement("more").onclick = showNextPage;
updateTable({ rowLimit: state.rowLimit });
