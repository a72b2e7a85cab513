// A click on a heading sorts by it: numbers largest first, text from A. A second click turns the order round, and a
// third puts it back as it was, which for phases is a tree.
const collator = new Intl.Collator('en', {numeric: true});

for (const table of document.querySelectorAll('table')) {
  const [body] = table.tBodies;
  const rows = [...body.rows];
  table.tHead.addEventListener('click', ({target}) => {
    const heading = target.closest('th');
    const isText = heading.classList.contains('text');
    const orders = isText ? [null, 'ascending', 'descending'] : [null, 'descending', 'ascending'];
    const order = orders[(orders.indexOf(heading.ariaSort) + 1) % orders.length];
    for (const other of heading.parentNode.cells) other.ariaSort = other === heading ? order : null;

    const compare = (a, b) => (isText ? collator.compare(a.textContent, b.textContent) : a.dataset.value - b.dataset.value);
    const isBlank = (cell) => !isText && !cell.dataset.value;
    const cells = rows.map((row) => row.cells[heading.cellIndex]);
    if (order) cells.sort((a, b) => isBlank(a) - isBlank(b) || (order === 'ascending' ? compare(a, b) : compare(b, a)));
    body.append(...cells.map((cell) => cell.parentNode));
  });
}
