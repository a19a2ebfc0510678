export const byId = (id) => document.getElementById(id);

// Strings among the children become text, and never markup.
export function el(tag, attributes = {}, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value !== undefined && value !== false) node.setAttribute(name, value);
  }
  node.append(...children.filter(Boolean));
  return node;
}

export const button = (label, onclick, attributes = {}) => el("button", { type: "button", onclick, ...attributes }, label);

export function fileButton(label, onFile, attributes = {}) {
  const onchange = async ({ target }) => {
    if (target.files.length) await onFile(target.files[0]);
    target.value = "";
  };
  return el("label", { class: "upload" }, label, el("input", { type: "file", onchange, ...attributes }));
}
