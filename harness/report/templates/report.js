const collator = new Intl.Collator("en", { numeric: true });
const highlightedRows = new Set();

function sortTable(heading) {
  const sign = heading.ariaSort === "ascending" ? -1 : 1;
  for (const other of heading.parentElement.cells) other.removeAttribute("aria-sort");
  heading.ariaSort = sign > 0 ? "ascending" : "descending";
  const compareText = (a, b) => sign * collator.compare(a.textContent, b.textContent);
  // In either direction, unranked numbers come after ranked ones, and cells without a number last.
  const getTier = ({ dataset }) => ("value" in dataset ? Number(dataset.tier ?? 0) : 9);
  const compareNumbers = (a, b) =>
    getTier(a) - getTier(b) || sign * (a.dataset.value - b.dataset.value) || 0;
  const compare = heading.classList.contains("n") ? compareNumbers : compareText;
  const index = heading.cellIndex;
  for (const body of heading.closest("table").tBodies) {
    body.append(...[...body.rows].sort((a, b) => compare(a.cells[index], b.cells[index])));
  }
}

function toggleHighlight(rowIndex) {
  if (!highlightedRows.delete(rowIndex)) highlightedRows.add(rowIndex);
  for (const button of document.querySelectorAll(".legend button")) {
    button.ariaPressed = String(highlightedRows.has(button.value));
  }
  for (const element of document.querySelectorAll("[data-row]")) {
    const isHighlighted = element.dataset.row.split("_").some((each) => highlightedRows.has(each));
    element.classList.toggle("highlighted", isHighlighted);
    element.classList.toggle("faded", highlightedRows.size > 0 && !isHighlighted);
  }
}

// A browser does not scroll to a focused heading that only the sticky first column covers.
function revealHeading(heading) {
  const sticky = heading.parentElement.cells[0];
  if (heading === sticky) return;
  const container = heading.closest(".table");
  const { left, right } = heading.getBoundingClientRect();
  const overflow = Math.max(0, right - container.getBoundingClientRect().right);
  container.scrollLeft += Math.min(overflow, left - sticky.getBoundingClientRect().right);
}

for (const heading of document.querySelectorAll("thead th")) {
  const button = document.createElement("button");
  button.append(...heading.childNodes);
  heading.append(button);
  heading.addEventListener("click", () => sortTable(heading));
  // After the browser's own scrolling, which follows the event.
  button.addEventListener("focus", () => {
    if (button.matches(":focus-visible")) requestAnimationFrame(() => revealHeading(heading));
  });
}
for (const button of document.querySelectorAll(".legend button")) {
  button.addEventListener("click", () => toggleHighlight(button.value));
}
