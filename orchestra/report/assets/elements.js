// The runs, and the means to show them. Text from a run only ever becomes a text node.
"use strict";

const { runs, version } = JSON.parse(document.getElementById("data").textContent);

// Okabe and Ito's palette, which stays distinct under the common kinds of colour blindness.
const COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#333333"];
const DASHES = [["solid", "solid"], ["dash", "dashed"], ["dot", "dotted"]];
runs.forEach((run, index) => {
  run.index = index;
  run.isShown = true;
  run.colour = COLOURS[index % COLOURS.length];
  [run.dash, run.border] = DASHES[Math.floor(index / COLOURS.length) % DASHES.length];
});

const find = (selector) => document.querySelector(selector);
const whole = (number) => number.toLocaleString("en-US");
const percent = (share) => (share > 0 && share < 0.005 ? "<1%" : `${Math.round(100 * share)}%`);
const sum = (numbers) => numbers.reduce((total, each) => total + each, 0);

function duration(seconds) {
  if (seconds === 0) return "0 s";
  if (seconds < 0.001) return "<1 ms";
  if (seconds < 0.9995) return `${Math.round(1000 * seconds)} ms`;
  if (seconds < 120) return `${seconds.toFixed(1)} s`;
  return seconds < 7200 ? `${(seconds / 60).toFixed(1)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

/** `element("p.note", ...children)`. */
function element(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const made = document.createElement(tag);
  made.classList.add(...classes);
  made.append(...children.flat().filter((child) => child !== null));
  return made;
}

function styled(made, style) {
  Object.assign(made.style, style);
  return made;
}

const note = (text) => element("p.note", text);
const aside = (text) => element("span.note", ` ${text}`);
const badge = (status) => element(`span.status.${status.replace(" ", "-")}`, status);

function runName(run) {
  const style = { borderTopColor: run.colour, borderTopStyle: run.border };
  return element("span.run", styled(element("span.swatch"), style), run.name);
}

/** *numeric* has the indices of the columns that are set flush right. */
function table(heads, rows, numeric = []) {
  const row = (tag, cells) =>
    element("tr", cells.map((cell, i) => element(numeric.includes(i) ? `${tag}.number` : tag, cell)));
  const body = element("tbody", rows.map((cells) => row("td", cells)));
  return element("div.scroll", element("table", element("thead", row("th", heads)), body));
}
