// Shows the tensors under the pointer, or at the moment that the arrow keys have reached.
const chart = document.getElementById("chart");
const cursor = document.getElementById("cursor");
const tip = document.getElementById("tip");
const moments = JSON.parse(document.getElementById("moments").textContent);
let current = 0;

function element(name, className, ...children) {
  const made = document.createElement(name);
  made.className = className;
  made.append(...children); // strings become text, never markup
  return made;
}

function show(index) {
  current = Math.max(0, Math.min(moments.length - 1, index));
  const { left, right, title, tensors } = moments[current];
  cursor.setAttribute("x", left);
  cursor.setAttribute("width", right - left);
  const rows = tensors.flatMap(([size, words, category]) => [
    element("span", "n", size),
    element("span", "", element("i", `swatch ${category}`), words),
  ]);
  tip.replaceChildren(element("strong", "", title), ...rows);
  tip.hidden = false;
  const scale = chart.clientWidth / chart.viewBox.baseVal.width;
  const after = right * scale + 14;
  const fitsAfter = after + tip.offsetWidth <= chart.clientWidth;
  tip.style.left = `${fitsAfter ? after : Math.max(0, left * scale - 14 - tip.offsetWidth)}px`;
}

function hide() {
  tip.hidden = true;
  cursor.setAttribute("width", 0);
}

chart.addEventListener("pointermove", (event) => {
  const { x } = new DOMPoint(event.clientX, event.clientY).matrixTransform(chart.getScreenCTM().inverse());
  const index = moments.findIndex((moment) => x < moment.right);
  show(index < 0 ? moments.length - 1 : index);
});
chart.addEventListener("keydown", (event) => {
  const step = { ArrowLeft: -1, ArrowRight: 1, Home: -moments.length, End: moments.length }[event.key];
  if (step) {
    event.preventDefault();
    show(current + step);
  } else if (event.key === "Escape") {
    hide();
  }
});
chart.addEventListener("pointerleave", hide);
chart.addEventListener("blur", hide);
