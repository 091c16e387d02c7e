// Shows the values under the pointer. The page is whole without it.
for (const figure of document.querySelectorAll("figure")) {
  const svg = figure.querySelector("svg");
  const cursor = figure.querySelector(".cursor");
  const readout = figure.querySelector(".readout");
  const curves = [...svg.querySelectorAll("[data-points]")].map((curve) => [curve, JSON.parse(curve.dataset.points)]);
  svg.addEventListener("pointermove", (event) => {
    const { x } = new DOMPoint(event.clientX, event.clientY).matrixTransform(svg.getScreenCTM().inverse());
    const rows = curves.map(([curve, points]) => {
      const nearest = points.reduce((best, point) => (Math.abs(point[0] - x) < Math.abs(best[0] - x) ? point : best));
      const row = document.createElement("div");
      row.className = `key ${curve.dataset.colour}`;
      row.textContent = `${curve.dataset.label}: ${nearest[1]}`;
      return row;
    });
    readout.replaceChildren(...rows);
    readout.classList.toggle("left", x > svg.viewBox.baseVal.width / 2);
    cursor.setAttribute("transform", `translate(${x})`);
    figure.classList.add("reading");
  });
  svg.addEventListener("pointerleave", () => figure.classList.remove("reading"));
}
