// A click on a heading sorts its table by that column, and another click reverses the order.
const parseCellNumber = (cell) => parseFloat(cell.textContent);

function sortByColumn(heading) {
  const table = heading.closest("table");
  const sign = heading.ariaSort === "ascending" ? -1 : 1;
  const compareRows = (first, second) => {
    const [a, b] = [first, second].map((row) => row.cells[heading.cellIndex]);
    if (!heading.classList.contains("number")) {
      return sign * a.textContent.localeCompare(b.textContent, "en", { numeric: true });
    }
    // Missing values stay at the bottom.
    const [x, y] = [a, b].map(parseCellNumber);
    return isNaN(x) - isNaN(y) || sign * (x - y);
  };
  for (const other of table.tHead.rows[0].cells) other.ariaSort = null;
  heading.ariaSort = sign > 0 ? "ascending" : "descending";
  table.tBodies[0].append(...[...table.tBodies[0].rows].sort(compareRows));
}

for (const button of document.querySelectorAll("th button")) {
  button.addEventListener("click", () => sortByColumn(button.parentElement));
}
