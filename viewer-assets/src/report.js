// A click on a heading sorts by it: numbers largest first, text from A. A second click turns the order round.
document.addEventListener('click', ({target}) => {
  const heading = target.closest('th');
  if (!heading) return;
  const isText = heading.classList.contains('text');
  const ascends = heading.ariaSort ? heading.ariaSort === 'descending' : isText;
  for (const other of heading.parentNode.cells) other.ariaSort = null;
  heading.ariaSort = ascends ? 'ascending' : 'descending';

  const collator = new Intl.Collator('en', {numeric: true});
  const compare = (a, b) => (isText ? collator.compare(a.textContent, b.textContent) : a.dataset.value - b.dataset.value);
  const isBlank = (cell) => !isText && !cell.dataset.value;
  const [body] = heading.closest('table').tBodies;
  const cells = [...body.rows].map((row) => row.cells[heading.cellIndex]);
  cells.sort((a, b) => isBlank(a) - isBlank(b) || (ascends ? compare(a, b) : compare(b, a)));
  body.append(...cells.map((cell) => cell.parentNode));
});
