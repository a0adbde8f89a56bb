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

export const button = (label, onclick, attributes = {}) =>
  element("button", { type: "button", onclick, ...attributes }, label);

/** Puts a word on a button for a moment. */
export function flash(control, text) {
  control.dataset.label ??= control.textContent;
  control.style.minWidth = `${control.offsetWidth}px`;
  control.textContent = text;
  setTimeout(() => (control.textContent = control.dataset.label), 1500);
}

export function choice(label, names, onchange) {
  const select = element(
    "select",
    { onchange },
    names.map((name) => element("option", {}, name)),
  );
  return { select, label: element("label", {}, `${label} `, select) };
}

/** A disclosure whose content, which may be large, is made while it is open. `refresh` remakes it. */
export function disclosure(label, makeContent) {
  const summary = element("summary", {}, label);
  const details = element("details", {}, summary);
  function refresh() {
    const content = details.open && makeContent();
    if (content === summary.nextSibling) return;
    summary.nextSibling?.remove();
    if (content) details.append(content);
  }
  details.addEventListener("toggle", refresh);
  return { details, refresh };
}
