// Sorting and filtering of tables. The page is complete without it.
for (const box of document.querySelectorAll(".table")) {
  const body = box.querySelector("tbody");
  const headings = [...box.querySelectorAll("th")];

  box.querySelector("input")?.addEventListener("input", (event) => {
    const words = event.target.value.toLowerCase().split(/\s+/);
    for (const row of body.rows) {
      const text = [...row.cells].map((cell) => cell.textContent).join(" ").toLowerCase();
      row.hidden = !words.every((word) => text.includes(word));
    }
  });

  headings.forEach((heading, column) => heading.addEventListener("click", () => {
    const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
    headings.forEach((other) => other.removeAttribute("aria-sort"));
    heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
    body.append(...[...body.rows].sort((one, other) => {
      const [a, b] = [one.cells[column], other.cells[column]];
      if (a.dataset.order && b.dataset.order) return sign * (a.dataset.order - b.dataset.order);
      if (a.dataset.order || b.dataset.order) return a.dataset.order ? -1 : 1;
      return sign * a.textContent.localeCompare(b.textContent, undefined, { numeric: true });
    }));
  }));
}
