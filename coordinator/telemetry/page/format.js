// The page's scripts are joined in one, in the order of CMakeLists.txt. This one makes elements and spells numbers.
// Whatever the server or the model says goes in as a text node, never as markup.
"use strict";

const byId = (id) => document.getElementById(id);

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

// Leaves equal text alone, so that a selection lasts and a screen reader does not repeat it.
function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

const whole = (value) => value.toLocaleString("en");
const plural = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
const capitalized = (text) => text.charAt(0).toUpperCase() + text.slice(1);
const joined = (...parts) => parts.filter(Boolean).join(" · ");

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

function figure(value) {
  if (!Number.isFinite(value)) return "–";
  return value >= 1e4 ? compact.format(value) : whole(Number(value.toFixed(value < 10 ? 1 : 0)));
}

function size(bytes) {
  const units = ["bytes", "KiB", "MiB", "GiB", "TiB"];
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), units.length - 1);
  return `${figure(bytes / 1024 ** power)} ${units[power]}`;
}
