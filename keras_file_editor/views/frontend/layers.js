// The model itself: the wiring beside the rows, and a layer's settings and neighbours.

const [LANE_WIDTH, ROW_HEIGHT, MOST_LANES] = [11, 23, 8];
const MARK_MEANINGS = {
  "training=True": "It is called with training=True, so it acts as in training when the model predicts, too.",
  rebuilt: "It was a custom layer, and was rebuilt from the operations of its trace.",
};

// Gives each layer's output a lane, from its own row down to the last row that uses it.
// For each row this returns its dot's lane, the lanes that pass by, and those that feed the dot.
function lanesOf(items) {
  const rowOf = new Map(items.map((item, index) => [item.path, index]));
  const lanes = []; // What each carries: { path, lastRow }.
  return items.map((item, index) => {
    const carried = (fits) => lanes.flatMap((lane, number) => (lane && fits(lane) ? [number] : []));
    const feeding = carried((lane) => item.layer?.inputs.includes(lane.path));
    const passing = carried((lane) => lane.lastRow > index);
    const ending = carried((lane) => lane.lastRow <= index);
    for (const number of ending) lanes[number] = null;
    if (!item.layer) return { passing, feeding };
    const free = lanes.indexOf(null);
    const dot = ending[0] ?? (free < 0 ? lanes.length : free);
    const lastRow = Math.max(-1, ...item.layer.consumers.map((path) => rowOf.get(path) ?? -1));
    lanes[dot] = lastRow > index ? { path: item.path, lastRow } : null;
    return { dot, passing, feeding, goesOn: lastRow > index };
  });
}

function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

// One picture for each of the rows. They are all as wide, so that the names line up.
function wiringViews(items) {
  const rows = lanesOf(items);
  const laneCount = rows.reduce((most, row) => Math.max(most, (row.dot ?? -1) + 1), 0);
  // Where there are many lanes, as in an Inception block, they move closer together.
  const step = LANE_WIDTH * Math.min(1, MOST_LANES / laneCount);
  const [x, middle] = [(lane) => 4 + lane * step, ROW_HEIGHT / 2];
  const view = ({ dot, passing, feeding, goesOn }) => {
    const strokes = [
      ...passing.map((lane) => `M${x(lane)} 0V${ROW_HEIGHT}`),
      ...feeding.map((lane) => `M${x(lane)} 0Q${x(lane)} ${middle} ${x(dot)} ${middle}`),
      goesOn ? `M${x(dot)} ${middle}V${ROW_HEIGHT}` : "",
    ];
    const dots = dot === undefined ? [] : [svg("circle", { cx: x(dot), cy: middle, r: 3 })];
    const size = { width: x(laneCount - 1) + 4, height: ROW_HEIGHT };
    const attributes = { class: "kfe-wiring", "aria-hidden": true, "data-lanes": passing.length + dots.length, ...size };
    return svg("svg", attributes, svg("path", { d: strokes.join("") }), ...dots);
  };
  return rows.map((row) => laneCount > 0 && view(row));
}

const markView = (mark) => make("span", { class: "kfe-badge kfe-warning", title: MARK_MEANINGS[mark] }, mark);

// `link` makes a link to the layer at a path.
function neighboursView(layer, link) {
  const line = (label, parts) => parts.length > 0 && bar(faint(label), ...parts);
  const holder = layer.full_name.split("/").at(-2);
  const output = layer.is_output ? [make("span", {}, layer.holder ? `the output of ${holder}` : "the model's output")] : [];
  return make(
    "div",
    { class: "kfe-stack" },
    ...layer.marks.map((mark) => bar(markView(mark), MARK_MEANINGS[mark])),
    line("Fed by", layer.inputs.map(link)),
    line("Feeds", [...layer.consumers.map(link), ...output]),
  );
}

function settingsView(layer) {
  const list = facts(layer.settings.filter(([, value]) => value !== "None"));
  const unset = layer.settings.filter(([, value]) => value === "None").map(([name]) => name);
  list.className = "kfe-settings";
  return make("div", { class: "kfe-stack" }, make("h3", {}, "Settings"), list, unset.length > 0 && faint(`None: ${unset.join(", ")}`));
}
