// Building elements. Strings become text nodes, so nothing is ever read as markup.

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name.slice("on".length), value);
    else if (value !== false) node.setAttribute(name, value === true ? "" : value);
  }
  node.append(...children.flat().filter(Boolean));
  return node;
}

export const element = (tag, attributes = {}, ...children) =>
  fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const note = (text) => element("p", { class: "note" }, text);

/** A port's name and type above its content. */
export function card(port, ...children) {
  const type = `${port.dtype}[${port.shape.join(", ")}]`;
  const kind = { key: " · PRNG key", complex: " · real, imaginary" }[port.kind] ?? "";
  const heading = element("h3", {}, port.name, " ", element("span", {}, type + kind));
  return element("article", { class: "card", "data-name": port.name }, heading, children.flat());
}

/** A disclosure whose content, which may be large, is made when it is opened. */
export function disclosure(label, makeContent) {
  const summary = element("summary", {}, label);
  const details = element("details", {}, summary);
  details.addEventListener("toggle", () => {
    while (summary.nextSibling) summary.nextSibling.remove();
    if (details.open) details.append(...[makeContent()].flat());
  });
  return details;
}
