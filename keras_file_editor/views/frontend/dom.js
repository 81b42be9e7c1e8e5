// Building blocks. The files here are joined into one module, in the order that page.py lists.
// Text from a checkpoint only ever becomes a text node.

function make(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value !== undefined) element.setAttribute(name, value);
  }
  element.append(...children.filter((child) => child));
  return element;
}

// The second click of a double click would land on whatever the first one brought there.
const onFirstClick = (action) => (event) => (event.detail > 1 ? event.preventDefault() : action(event));
const button = (label, action) => make("button", { type: "button", onclick: onFirstClick(action) }, label);
const bar = (...children) => make("div", { class: "kfe-bar" }, ...children);
const faint = (words) => make("span", { class: "kfe-faint" }, words);
const badge = (level) => make("span", { class: `kfe-badge kfe-${level.toLowerCase()}` }, level);
const count = (number) => number.toLocaleString("en");
const figure = (value) => (typeof value === "number" ? String(Number(value.toPrecision(4))) : String(value));

function facts(pairs) {
  const fact = ([label, value, level]) => make("div", {}, make("dt", {}, label), make("dd", { class: level }, value));
  return make("dl", {}, ...pairs.filter(([, value]) => value).map(fact));
}

async function copy(words) {
  try {
    await navigator.clipboard.writeText(words);
  } catch {
    // A sandboxed frame has no clipboard API.
    const [field, focused] = [make("textarea", {}, words), document.activeElement];
    document.body.append(field);
    field.select();
    document.execCommand("copy");
    field.remove();
    focused?.focus();
  }
}

// `words` gives the text at the time of the click.
function copyButton(label, words) {
  const element = button(label, async () => {
    await copy(words());
    element.textContent = "Copied";
    setTimeout(() => (element.textContent = label), 1500);
  });
  return element;
}
