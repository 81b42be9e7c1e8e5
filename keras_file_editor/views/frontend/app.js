// The viewer that the report and the widget share. Text from a file only ever becomes a text node.

const MOST_ROWS = 5000;
const [STEPS, BLANK, NAN, INF] = [124, -126, -128, 127]; // As in page.py.

function make(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value !== undefined) element.setAttribute(name, value);
  }
  element.append(...children.filter((child) => child));
  return element;
}

const button = (label, onclick) => make("button", { type: "button", onclick }, label);
const faint = (words) => make("span", { class: "kfe-faint" }, words);
const count = (number) => number.toLocaleString("en");
const shapeOf = (weight) => `(${weight.shape.join(", ")})`;
const figure = (value) =>
  typeof value === "number" ? String(Number(value.toPrecision(4))) : String(value);

function facts(pairs) {
  const fact = ([label, value, level]) =>
    make("div", {}, make("dt", {}, label), make("dd", { class: level }, value));
  return make("dl", {}, ...pairs.map(fact));
}

function colour(code) {
  if (code === BLANK) return "#8884";
  if (code === NAN) return "#00b050";
  if (code === INF) return "#000";
  const end = code < 0 ? [33, 102, 172] : [178, 24, 43];
  return `rgb(${end.map((part) => 247 + ((part - 247) * Math.abs(code)) / STEPS)})`;
}

function drawGrid(grid, codes) {
  const [rows, columns] = grid.size;
  const [width, height] = [1120, Math.min(720, rows * Math.max(64, 1120 / columns), rows * 120)];
  const canvas = make("canvas", { class: "kfe-grid", width, height, role: "img" });
  const pen = canvas.getContext("2d");
  const [across, down] = [width / columns, canvas.height / rows];
  Object.assign(pen, { font: "22px system-ui", textAlign: "center", textBaseline: "middle" });
  codes.forEach((code, index) => {
    const [x, y] = [(index % columns) * across, Math.floor(index / columns) * down];
    pen.fillStyle = colour(code);
    pen.fillRect(Math.floor(x), Math.floor(y), Math.ceil(across) + 1, Math.ceil(down) + 1);
    if (grid.values && across >= 88 && down >= 30 && code !== BLANK) {
      const value = Number(grid.values[index]);
      pen.fillStyle = Math.abs(code) > STEPS * 0.6 ? "#fff" : "#000";
      const words = Number.isFinite(value) ? figure(value) : grid.values[index];
      pen.fillText(words, x + across / 2, y + down / 2, across - 6);
    }
  });
  return canvas;
}

function indexOf(flat, shape) {
  const index = [];
  for (const size of [...shape].reverse()) {
    index.unshift(flat % size);
    flat = Math.floor(flat / size);
  }
  return `[${index.join(", ")}]`;
}

// `zoom` fetches a window of the tensor. A report has none.
function gridView(weight, grid, zoom) {
  const codes = Int8Array.from(atob(grid.codes), (letter) => letter.charCodeAt(0));
  const [top, bottom, left, right] = grid.window;
  const isShrunk = grid.step[0] * grid.step[1] > 1;
  const canvas = drawGrid(grid, codes);
  canvas.setAttribute("aria-label", `Colour grid of ${weight.path}`);
  const readout = make("div", { class: "kfe-key" }, "\u00a0");
  const cellAt = (event) => {
    const box = canvas.getBoundingClientRect();
    const shares = [(event.clientY - box.top) / box.height, (event.clientX - box.left) / box.width];
    return shares.map((share, axis) =>
      Math.max(0, Math.min(grid.size[axis] - 1, Math.floor(share * grid.size[axis]))),
    );
  };
  const elementOf = ([row, column]) => [top + row * grid.step[0], left + column * grid.step[1]];
  canvas.addEventListener("mousemove", (event) => {
    const cell = cellAt(event);
    const [at, [row, column]] = [cell[0] * grid.size[1] + cell[1], elementOf(cell)];
    const rough = { [NAN]: "nan", [INF]: "inf" }[codes[at]] ?? `about ${figure((codes[at] / STEPS) * grid.reach)}`;
    const place = (isShrunk ? "from " : "") + indexOf(row * grid.matrix[1] + column, weight.shape);
    readout.textContent = codes[at] === BLANK ? "\u00a0" : `${place}: ${grid.values?.[at] ?? rough}`;
  });
  const scale = [figure(-grid.reach), make("span", { class: "kfe-scale" }), figure(grid.reach)];
  const odd = codes.some((code) => code === NAN || code === INF) && faint("green: NaN, black: Inf");
  const extent = `Rows ${top} to ${bottom - 1}, columns ${left} to ${right - 1} of ${grid.matrix.join(" × ")}.`;
  const view = make(
    "div",
    {},
    canvas,
    make("div", { class: "kfe-bar" }, ...scale, odd),
    readout,
    faint(extent + (isShrunk ? " Each cell shows its most extreme value." : "")),
  );
  if (zoom) {
    const around = async (centre, factor) => {
      const edges = [bottom - top, right - left].flatMap((span, axis) => {
        const size = Math.min(grid.matrix[axis], Math.max(8, Math.ceil(span * factor)));
        const start = Math.max(0, Math.min(grid.matrix[axis] - size, Math.round(centre[axis] - size / 2)));
        return [start, start + size];
      });
      const focused = [...view.querySelectorAll("button")].indexOf(document.activeElement);
      const next = gridView(weight, (await zoom(weight.path, edges)) ?? grid, zoom);
      view.replaceWith(next);
      next.querySelectorAll("button")[focused]?.focus();
    };
    const middle = (down = 0, across = 0) => [
      (top + bottom) / 2 + down * (bottom - top),
      (left + right) / 2 + across * (right - left),
    ];
    canvas.addEventListener("click", (event) => around(elementOf(cellAt(event)), 1 / 4));
    const moves = { "←": [0, -0.5], "↑": [-0.5, 0], "↓": [0.5, 0], "→": [0, 0.5] };
    const controls = [
      button("Zoom in", () => around(middle(), 1 / 4)),
      button("Zoom out", () => around(middle(), 4)),
      ...Object.entries(moves).map(([label, by]) => button(label, () => around(middle(...by), 1))),
    ];
    view.append(make("div", { class: "kfe-bar" }, ...controls));
  }
  return view;
}

function statisticsView(found) {
  const pairs = ["min", "max", "mean", "std"]
    .filter((name) => found[name] !== null)
    .map((name) => [name, figure(found[name])]);
  if (found.sparsity !== null) pairs.push(["zeros", `${figure(100 * found.sparsity)}%`]);
  for (const [label, number] of [["NaN", found.nan], ["Inf", found.inf]]) {
    pairs.push([label, count(number), number ? "kfe-error" : undefined]);
  }
  if (found.unique) pairs.push(["distinct values", found.unique.map(figure).join(", ")]);
  return facts(pairs);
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

class Viewer {
  // `source` has preview(path), and may have zoom(path, window) and actions(item).
  constructor(parent, source) {
    Object.assign(this, { source, opened: new Set(), selected: null });
    const search = { type: "search", placeholder: "Search paths, names and classes", "aria-label": "Search" };
    this.search = make("input", { ...search, oninput: () => this.drawTree() });
    this.head = make("div", { class: "kfe-head" });
    this.findings = button("", () => this.select(null));
    this.bar = make("div", { class: "kfe-bar" }, this.search, this.findings);
    const tree = { class: "kfe-tree", role: "tree", "aria-label": "Layers" };
    this.tree = make("div", { ...tree, onkeydown: (event) => this.onKey(event) });
    this.detail = make("div", { class: "kfe-detail" });
    this.status = make("div", { class: "kfe-status", role: "status" });
    const panes = make("div", { class: "kfe-panes" }, this.tree, this.detail);
    // The attribute keeps JupyterLab's own shortcuts away from our keys.
    const root = { class: "kfe", "data-lm-suppress-shortcuts": "true" };
    this.root = make("div", root, this.head, this.bar, panes, this.status);
    parent.append(this.root);
  }

  show(state) {
    this.items = new Map();
    const toItem = (entry, parent, base) => {
      const label = entry.path.slice(base ? base.length + 1 : 0);
      const item = { ...entry, label, parent, isWeight: !entry.children, marks: [], below: [] };
      this.items.set(entry.path, item);
      // `layers` holds nothing but layers, so they stand in its place.
      const held = (entry.children ?? []).flatMap((c) => (/(^|\/)layers$/.test(c.path) && !c.weights.length ? c.children : c));
      item.members = [...(entry.weights ?? []), ...held].map((inner) => toItem(inner, item, entry.path));
      return item;
    };
    this.top = toItem(state.tree, null, "");
    this.marks = state.marks;
    for (const mark of this.marks) {
      let path = mark.path;
      while (!this.items.has(path)) path = path.slice(0, Math.max(0, path.lastIndexOf("/")));
      const item = this.items.get(path);
      item.marks.push(mark);
      for (let above = item; above; above = above.parent) above.below.push(mark);
    }
    this.head.replaceChildren(facts(state.facts));
    this.findings.textContent = `Findings (${this.marks.length})`;
    this.findings.hidden = !this.marks.length;
    this.select(this.items.get(this.selected?.path) ?? null);
  }

  visible() {
    const words = this.search.value.trim().toLowerCase();
    if (words) {
      const fits = (item) => [item.path, item.name, item.class].some((t) => t?.toLowerCase().includes(words));
      return [...this.items.values()].filter((item) => item.parent && fits(item)).map((item) => [item, 0, item.path]);
    }
    const under = (item, depth) =>
      item.members.flatMap((inner) => [
        [inner, depth, inner.label],
        ...(this.opened.has(inner.path) ? under(inner, depth + 1) : []),
      ]);
    return under(this.top, 0);
  }

  row([item, depth, label]) {
    const levels = [...new Set(item.below.map((mark) => mark.level))];
    const about = item.isWeight ? `${shapeOf(item)} ${item.dtype}` : item.class;
    const attributes = {
      class: "kfe-row",
      role: "treeitem",
      tabindex: -1,
      "aria-level": depth + 1,
      "aria-selected": item === this.selected,
      "aria-expanded": item.members.length && !this.search.value.trim() ? this.opened.has(item.path) : undefined,
      "data-path": item.path,
      onclick: () => this.activate(item),
    };
    const row = make(
      "div",
      attributes,
      make("span", { class: "kfe-key" }, label),
      item.name !== label.split("/").pop() && item.name && make("span", {}, item.name),
      about && faint(about),
      ...levels.map((level) => make("span", { class: `kfe-badge kfe-${level}` }, level)),
      item.parameters > 0 && make("span", { class: "kfe-size" }, count(item.parameters)),
    );
    row.style.paddingLeft = `${12 + 16 * depth}px`;
    return row;
  }

  drawTree() {
    const [hadFocus, all] = [this.tree.contains(document.activeElement), this.visible()];
    this.shown = all.slice(0, MOST_ROWS).map(([item]) => item);
    const rows = all.slice(0, MOST_ROWS).map((entry) => this.row(entry));
    const rest = all.length > MOST_ROWS ? `${count(all.length - MOST_ROWS)} more: search to narrow them down.` : "";
    this.tree.replaceChildren(...rows, make("div", { class: "kfe-status" }, all.length ? rest : "Nothing matches."));
    const current = rows[Math.max(0, this.shown.indexOf(this.selected))];
    current?.setAttribute("tabindex", 0);
    if (hadFocus) current?.focus();
  }

  activate(item) {
    if (!this.opened.delete(item.path)) this.opened.add(item.path);
    this.select(item);
  }

  onKey(event) {
    const item = this.items.get(event.target.dataset.path);
    if (!item || event.ctrlKey || event.metaKey || event.altKey) return;
    const [at, isOpen] = [this.shown.indexOf(item), this.opened.has(item.path) && item.members.length];
    const go = (other) => other?.parent && this.select(other);
    const action = {
      ArrowDown: () => go(this.shown[at + 1]),
      ArrowUp: () => go(this.shown[at - 1]),
      ArrowRight: () => (isOpen ? go(item.members[0]) : this.activate(item)),
      ArrowLeft: () => (isOpen ? this.activate(item) : go(item.parent)),
      Home: () => go(this.shown[0]),
      End: () => go(this.shown.at(-1)),
      Enter: () => this.activate(item),
      " ": () => this.activate(item),
      "/": () => this.search.focus(),
      c: () => this.copyPath(item),
    }[event.key];
    if (action) {
      event.preventDefault();
      event.stopPropagation();
      action();
    }
  }

  async copyPath(item) {
    await copy(item.path);
    this.say(`Copied ${item.path}`);
  }

  say(words, level = "") {
    this.status.textContent = words;
    this.status.className = `kfe-status ${level}`;
  }

  async select(item) {
    this.selected = item;
    for (let above = item?.parent; above; above = above.parent) this.opened.add(above.path);
    this.drawTree();
    const marks = (item ? item.below : this.marks).slice(0, 200).map((mark) =>
      make(
        "div",
        {},
        make("span", { class: `kfe-badge kfe-${mark.level}` }, mark.level),
        make("span", { class: "kfe-key" }, ` ${mark.path} `),
        mark.message,
      ),
    );
    if (!item) {
      const help = "Click a layer to open it, and a tensor to see it. Keys: arrows, Enter, / to search, c to copy a path.";
      return this.detail.replaceChildren(make("div", {}, faint(help)), ...marks);
    }
    const pairs = item.isWeight
      ? [["Name", item.name], ["Shape", shapeOf(item)], ["Dtype", item.dtype]]
      : [["Name", item.name], ["Class", item.class], ["Assets", Object.keys(item.assets).join(", ")]];
    pairs.push(["Parameters", count(item.parameters)], ["Bytes", count(item.bytes)]);
    const title = [make("h2", {}, item.path), button("Copy path", () => this.copyPath(item))];
    const body = make("div", {}, item.isWeight && faint("Reading…"));
    this.detail.replaceChildren(
      make("div", { class: "kfe-bar" }, ...title),
      facts(pairs.filter(([, value]) => value)),
      ...marks,
      ...(this.source.actions?.(item) ?? []),
      body,
    );
    if (item.isWeight) {
      const found = await this.source.preview(item.path);
      if (!found) return body.replaceChildren(faint("Not read here. Use to_html() or widget()."));
      const grid = found.grid ? [gridView(item, found.grid, this.source.zoom)] : [];
      body.replaceWith(statisticsView(found.statistics), ...grid);
    }
  }
}
