// The tree and the pane beside it, which the report and the widget share.

const MOST_ROWS = 5000;
const HELP = "Click a layer to open it, and a tensor to see it. Keys: arrows, Enter, / to search, c to copy a path.";

// Keras 2.13 has another key for `layers`.
const LAYER_LIST = /(^|\/)(layers|_layer_checkpoint_dependencies)$/;
const LAYER_LIST_PREFIX = /^(layers|_layer_checkpoint_dependencies)\//;

const shapeOf = (weight) => `(${weight.shape.join(", ")})`;
const isTyping = (event) => event.target.matches("input, textarea");
const isPlainKey = (event) => !event.ctrlKey && !event.metaKey && !event.altKey;

// The summary's tree by path. `below` holds the findings in and under each item.
function itemsOf(state) {
  const items = new Map();
  const toItem = (entry, parent, base) => {
    const inside = entry.path.slice(base ? base.length + 1 : 0);
    const label = entry.children ? inside.replace(LAYER_LIST_PREFIX, "") : inside;
    const item = { ...entry, label, parent, isWeight: !entry.children, below: [] };
    items.set(entry.path, item);
    // `layers` holds nothing but layers, so they stand in its place.
    const isList = (child) => LAYER_LIST.test(child.path) && !child.weights.length;
    const held = (entry.children ?? []).flatMap((child) => (isList(child) ? child.children : child));
    item.members = [...(entry.weights ?? []), ...held].map((inner) => toItem(inner, item, entry.path));
    return item;
  };
  toItem(state.tree, null, "");
  addLayers(items, state.layers);
  for (const mark of state.marks) {
    for (let above = nearest(items, mark.path); above; above = above.parent) above.below.push(mark);
  }
  return items;
}

// Puts each model's layers in the config's order. One that stores nothing, such as `x + y`, gets a row too.
function addLayers(items, layers) {
  for (const layer of layers) {
    if (!items.has(layer.path)) {
      const parent = items.get(layer.holder);
      const empty = { parameters: 0, bytes: 0, assets: {}, weights: [], members: [], below: [] };
      items.set(layer.path, { ...empty, path: layer.path, name: layer.name, label: "", parent, isUnstored: true });
    }
    const item = items.get(layer.path);
    Object.assign(item, { layer, class: item.class ?? layer.class });
  }
  for (const holder of new Set(layers.map((layer) => items.get(layer.holder)))) {
    const listed = new Set(layers.filter((layer) => layer.holder === holder.path).map((layer) => items.get(layer.path)));
    holder.members = [...listed, ...holder.members.filter((member) => !listed.has(member))];
  }
}

// The layer that an item belongs to, as the user's code calls it.
function layerOf(item) {
  const named = [];
  for (let above = item.isWeight ? item.parent : item; above.parent; above = above.parent) named.push(above);
  return named.find((each) => each.layer) ?? named.find((each) => each.name);
}

function nearest(items, path) {
  while (!items.has(path)) path = path.slice(0, Math.max(0, path.lastIndexOf("/")));
  return items.get(path);
}

class Viewer {
  // `source` has preview(path), and may have zoom(path, window), actions(item) and choose(hints).
  constructor(parent, source) {
    Object.assign(this, { source, opened: new Set(), selected: null });
    this.search = make("input", {
      type: "search",
      placeholder: "Search paths, names and classes",
      "aria-label": "Search",
      oninput: () => this.onSearch(),
      onkeydown: (event) => this.onSearchKey(event),
    });
    this.head = make("div", { class: "kfe-head" });
    this.findings = button("", () => this.select(null));
    this.bar = bar(this.search, this.findings);
    this.tree = make("div", { class: "kfe-tree", role: "tree", "aria-label": "Layers", onkeydown: (event) => this.onKey(event) });
    this.detail = make("div", { class: "kfe-detail kfe-stack" });
    this.status = make("div", { class: "kfe-status", role: "status" });
    const headings = make("div", { class: "kfe-headings" }, faint("Layer name, class, storage key"), faint("Parameters"));
    const panes = make("div", { class: "kfe-panes" }, make("div", { class: "kfe-left" }, headings, this.tree), this.detail);
    this.root = make("div", { class: "kfe", tabindex: -1 }, this.head, this.bar, this.status, panes);
    parent.append(this.root);
  }

  // `/` leads to the search box from anywhere inside `element`.
  listenForSearch(element) {
    element.addEventListener("keydown", (event) => {
      if (event.key !== "/" || isTyping(event) || !isPlainKey(event)) return;
      event.preventDefault();
      this.search.focus();
      this.search.select();
    });
  }

  show(state) {
    Object.assign(this, { state, items: itemsOf(state) });
    this.head.replaceChildren(...(state.verdict ? [verdictView(state.verdict)] : []), facts(state.facts));
    this.findings.textContent = `Findings (${count(state.marks.length)})`;
    this.findings.hidden = !state.marks.length && !state.verdict;
    // After an edit, another layer may be at the same path.
    const same = this.items.get(this.selected?.path);
    const owner = (item) => (item.isWeight ? item.parent : item);
    this.select(same && owner(same).identity === owner(this.selected).identity ? same : null);
  }

  get words() {
    return this.search.value.trim().toLowerCase();
  }

  // [item, depth, label] for each row. While searching, the hits take the top level's place.
  visible() {
    const rowsOf = (item, depth, label) => [
      [item, depth, label],
      ...(this.isOpen(item) ? item.members.flatMap((inner) => rowsOf(inner, depth + 1, inner.label)) : []),
    ];
    if (!this.words) return this.items.get("").members.flatMap((item) => rowsOf(item, 0, item.label));
    const [words, hits] = [this.words, []];
    const fits = (item) => [item.path, item.name, item.class].some((text) => text?.toLowerCase().includes(words));
    const collect = (item) => (fits(item) ? hits.push(item) : item.members.forEach(collect));
    this.items.get("").members.forEach(collect);
    return hits.flatMap((item) => rowsOf(item, 0, item.isUnstored ? "" : item.path));
  }

  isOpen(item) {
    return item.members.length > 0 && this.opened.has(item.path);
  }

  row([item, depth, label], wiring) {
    const name = item.name;
    // The key `batch_normalization_3` says the class, and a legacy file's key is the name.
    const keyGivesClass = label.replace(/_\d+$|_/g, "") === item.class?.toLowerCase();
    const about = item.isWeight ? `${shapeOf(item)} ${item.dtype}` : !(keyGivesClass && label !== name) && item.class;
    const attributes = {
      class: item.isWeight || item.tensors ? "kfe-row" : "kfe-row kfe-weightless",
      role: "treeitem",
      tabindex: -1,
      title: [item.path, name].filter((part) => part).join("\n"),
      "aria-level": depth + 1,
      "aria-selected": item === this.selected,
      "aria-expanded": item.members.length ? this.isOpen(item) : undefined,
      "data-path": item.path,
      onclick: onFirstClick(() => this.activate(item)),
    };
    const opener = make("span", { class: "kfe-opener" });
    opener.style.marginLeft = `${16 * depth}px`;
    return make(
      "div",
      attributes,
      wiring,
      opener,
      name ? make("span", { class: "kfe-name" }, name) : make("span", { class: "kfe-name kfe-key" }, label),
      about && faint(about),
      name && label !== name && make("span", { class: "kfe-key kfe-faint" }, item.isWeight ? `key ${label}` : label),
      ...(item.layer?.marks ?? []).map(markView),
      ...[...new Set(item.below.map((mark) => mark.level))].map(badge),
      item.parameters > 0 && make("span", { class: "kfe-size" }, count(item.parameters)),
    );
  }

  drawTree(takesFocus = this.tree.contains(document.activeElement)) {
    const all = this.visible();
    const at = all.findIndex(([item]) => item === this.selected);
    const start = at < MOST_ROWS - 100 ? 0 : at - MOST_ROWS / 2;
    const part = all.slice(start, start + MOST_ROWS);
    const wiring = this.words ? [] : wiringViews(part.map(([item]) => item));
    const rows = part.map((entry, index) => this.row(entry, wiring[index]));
    const rest = all.length > part.length ? `${count(all.length - part.length)} more: search to narrow them down.` : "";
    this.shown = part.map(([item]) => item);
    this.tree.replaceChildren(...rows, make("div", { class: "kfe-note" }, all.length ? rest : "Nothing matches."));
    const current = rows[Math.max(0, at - start)];
    current?.setAttribute("tabindex", 0);
    if (takesFocus) current?.focus({ preventScroll: true });
    if (at >= 0) this.reveal(current);
  }

  // `scrollIntoView` would move the notebook around the widget too.
  reveal(row) {
    const [box, pane] = [row.getBoundingClientRect(), this.tree.getBoundingClientRect()];
    if (box.top < pane.top || box.bottom > pane.bottom) this.tree.scrollTop += box.top - pane.top - pane.height / 3;
  }

  onSearch() {
    this.tree.scrollTop = 0;
    this.drawTree();
  }

  onSearchKey(event) {
    if (!["Enter", "ArrowDown"].includes(event.key) || !this.shown.length) return;
    event.preventDefault();
    if (event.key === "Enter") this.opened.add(this.shown[0].path);
    this.select(this.shown[0], true);
  }

  activate(item) {
    if (!this.opened.delete(item.path)) this.opened.add(item.path);
    this.select(item, true);
  }

  onKey(event) {
    const item = this.items.get(event.target.dataset.path);
    if (!item || !isPlainKey(event) || event.shiftKey) return;
    const at = this.shown.indexOf(item);
    const go = (other) => this.shown.includes(other) && this.select(other);
    const action = {
      ArrowDown: () => go(this.shown[at + 1]),
      ArrowUp: () => (at === 0 && this.words ? this.search.focus() : go(this.shown[at - 1])),
      ArrowRight: () => (this.isOpen(item) ? go(item.members[0]) : this.activate(item)),
      ArrowLeft: () => (this.isOpen(item) ? this.activate(item) : go(item.parent)),
      Home: () => go(this.shown[0]),
      End: () => go(this.shown.at(-1)),
      Enter: () => this.activate(item),
      " ": () => this.activate(item),
      c: () => this.copyPath(item),
    }[event.key];
    if (action) {
      event.preventDefault();
      action();
    }
  }

  async copyPath(item) {
    await copy(item.path);
    this.say(`Copied ${item.path}`);
  }

  say(words, level = "", ...controls) {
    this.status.replaceChildren(...(words ? [make("span", { class: "kfe-lines" }, words), ...controls] : []));
    this.status.className = `kfe-status ${level}`;
  }

  // Focus that a replaced control had stays inside, where a notebook's shortcuts do not reach.
  showDetail(...children) {
    const hadFocus = this.detail.contains(document.activeElement);
    this.detail.replaceChildren(...children.filter((child) => child));
    this.detail.scrollTop = 0;
    if (hadFocus) this.root.focus({ preventScroll: true });
  }

  findingsOf(marks) {
    return findingsView(marks, (mark) => {
      const item = nearest(this.items, mark.path);
      if (!item.parent) return this.say(`${mark.path || "This finding"} has no row in the file's tree.`);
      this.opened.add(item.path);
      this.goTo(item);
    });
  }

  goTo(item) {
    this.search.value = "";
    this.select(item, true);
  }

  linkTo(item) {
    return make("button", { type: "button", class: "kfe-link", onclick: onFirstClick(() => this.goTo(item)) }, item.name);
  }

  showOverview() {
    const { advice, marks } = this.state;
    this.showDetail(
      advice && adviceView(advice, this.source.choose),
      marks.length > 0 && make("h3", {}, "Findings"),
      this.findingsOf(marks),
      faint(HELP),
    );
  }

  async select(item, takesFocus) {
    this.selected = item;
    for (let above = item?.parent; above; above = above.parent) this.opened.add(above.path);
    this.drawTree(takesFocus);
    if (!item) return this.showOverview();
    const { layer } = item;
    const owner = layerOf(item);
    const pairs = item.isWeight
      ? [["Name", item.name], ["Shape", shapeOf(item)], ["Dtype", item.dtype]]
      : [["Class", item.class], ["Output shape", layer && (layer.output_shape || "not recorded")], ["Assets", Object.keys(item.assets).join(", ")]];
    const sizes = [["Parameters", count(item.parameters)], ["Bytes", count(item.bytes)]];
    const title = make("h2", {}, (!item.isWeight && item.name) || item.path);
    const path = !item.isUnstored && [!item.isWeight && item.name && faint(item.path), copyButton("Copy path", () => item.path)];
    const body = make("div", {}, item.isWeight && faint("Reading…"));
    this.showDetail(
      bar(title, ...(path || [])),
      facts([["Layer", owner && owner !== item && this.linkTo(owner)], ...pairs, ...(item.isUnstored ? [] : sizes)]),
      layer && neighboursView(layer, (other) => this.linkTo(this.items.get(other))),
      item.below.length > 0 && this.findingsOf(item.below),
      item.isWeight && body,
      ...(this.source.actions?.(item) ?? []),
      layer?.settings.length > 0 && settingsView(layer),
    );
    if (!item.isWeight) return;
    const previews = await this.source.preview(item.path);
    const zoom = this.source.zoom && ((window) => this.source.zoom(item.path, window));
    body.replaceChildren(previews ? tensorView(item.path, previews, zoom) : faint("Not read here. Use to_html() or widget()."));
  }
}
