// Small helpers for the page. Strings are inserted only as text nodes, never as HTML.

export const byId = (id) => document.getElementById(id);

export const fromTemplate = (id) => byId(id).content.firstElementChild.cloneNode(true);

export function element(tag, ...children) {
  const made = document.createElement(tag);
  made.append(...children);
  return made;
}

export const formatNumber = (value, decimals = 0) =>
  value.toLocaleString("en", { maximumFractionDigits: decimals });
