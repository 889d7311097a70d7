// The unit view. The URL fragment identifies the open unit, so that links, Back and Forward all work.
const FRAGMENT_PREFIX = "#unit=";
const dialog = getElement("unit-view");
let views = null; // parsed lazily, so that a large page loads quickly
let wasOpenedFromTable = false;

function decodeFragment(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    return text; // a hand-typed fragment with an unescaped %
  }
}

// The fields are clones of the row's cells, so that the view and the table cannot disagree.
function renderFields(unit) {
  for (const cell of [...unit.row.cells].slice(1).filter(cell => cell.textContent && !cell.matches(".abstract"))) {
    const field = appendElement(getElement("unit-facts"), "div");
    const [label, subheading] = headerCells[cell.cellIndex].firstChild.childNodes;
    const suffix = subheading ? ` (${subheading.textContent})` : "";
    appendElement(field, "dt", {}, label.textContent.trim() + suffix);
    appendElement(field, "dd").append(...cell.cloneNode(true).childNodes);
  }
}

function renderReasons(reasons) {
  appendElement(getElement("unit-reasons"), "h3", {}, "Reasons for this forecast");
  const list = appendElement(getElement("unit-reasons"), "ul");
  for (const reason of reasons) appendElement(list, "li", {}, reason);
}

function showUnit(unitId) {
  for (const id of ["unit-facts", "unit-reasons", "unit-words", "unit-charts"]) getElement(id).replaceChildren();
  getElement("unit-title").textContent = `Unit ${unitId}`;
  const appendParagraph = (text, attributes) => appendElement(getElement("unit-words"), "p", attributes, text);
  const unit = units.find(unit => unit.id === unitId);
  if (unit) {
    views ??= JSON.parse(getElement("views").textContent);
    const { reasons, sentences, charts } = views.units[unit.index];
    renderFields(unit);
    if (reasons.length) renderReasons(reasons);
    for (const sentence of sentences) appendParagraph(sentence);
    for (const chart of charts) drawChart(getElement("unit-charts"), views.specs[chart.spec], chart);
    if (unit.index >= views.history_count) appendParagraph(views.no_history_message, { class: "note" });
  } else {
    appendParagraph("This report has no such unit.");
  }
  if (!dialog.open) dialog.showModal();
  getElement("unit-body").scrollTop = 0;
}

function syncWithFragment() {
  if (location.hash.startsWith(FRAGMENT_PREFIX)) showUnit(decodeFragment(location.hash.slice(FRAGMENT_PREFIX.length)));
  else dialog.close();
}

// Handles Close, Escape and a backdrop click, which must leave the session history as Back would.
function handleDialogClose() {
  if (!location.hash.startsWith(FRAGMENT_PREFIX) || dialog.open) return;
  if (wasOpenedFromTable) history.back();
  else location.replace("#");
}

window.onhashchange = () => {
  wasOpenedFromTable = !dialog.open;
  saveTableState();
  syncWithFragment();
};
tableBody.onclick = event => {
  if (event.detail > 1) return event.preventDefault();
  // Back to an entry with a section's fragment would scroll to that section.
  history.replaceState(history.state, "", location.href.split("#")[0]);
  const isSelectingText = !getSelection().isCollapsed;
  if (event.target.closest("a") || isSelectingText) return;
  const link = event.target.closest("tr").querySelector("a");
  link.focus({ preventScroll: true });
  link.click();
};
dialog.onclose = handleDialogClose;
// The second click of a double click on a row lands on the dialog that the first one opened.
dialog.onclick = event => {
  if (event.detail <= 1 && [dialog, getElement("close")].includes(event.target)) dialog.close();
};
getElement("unit-origin").textContent = `${document.title}. ${getElement("origin").textContent}`;
syncWithFragment();
