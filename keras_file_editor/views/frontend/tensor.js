// A tensor's statistics and colour grid.

const [STEPS, BLANK, NAN, INF] = [124, -126, -128, 127]; // As in previews.py.
const MOST_RINGS = 48;

const bytesOf = (base64) => Uint8Array.from(atob(base64), (letter) => letter.charCodeAt(0)).buffer;

function decoded(grid) {
  const Numbers = grid.is_double ? Float64Array : Float32Array;
  return { ...grid, codes: new Int8Array(bytesOf(grid.codes)), values: grid.values && new Numbers(bytesOf(grid.values)) };
}

function colour(code) {
  if (code === BLANK) return "#8884";
  if (code === NAN) return "#00b050";
  if (code === INF) return "#000";
  const end = code < 0 ? [33, 102, 172] : [178, 24, 43];
  return `rgb(${end.map((part) => 247 + ((part - 247) * Math.abs(code)) / STEPS)})`;
}

// The canvas has two pixels for each of the page's.
function drawGrid(grid, width, mostHeight) {
  const [rows, columns] = grid.size;
  const height = Math.min(mostHeight, rows * Math.max(48, width / columns), rows * 120);
  const canvas = make("canvas", { class: "kfe-grid", width, height, role: "img" });
  canvas.style.maxWidth = `${width / 2}px`;
  const pen = canvas.getContext("2d");
  const [across, down] = [width / columns, canvas.height / rows];
  const centre = (index) => [((index % columns) + 0.5) * across, (Math.floor(index / columns) + 0.5) * down];
  const odd = [];
  Object.assign(pen, { font: "22px system-ui", textAlign: "center", textBaseline: "middle" });
  grid.codes.forEach((code, index) => {
    const [x, y] = centre(index);
    pen.fillStyle = colour(code);
    pen.fillRect(Math.floor(x - across / 2), Math.floor(y - down / 2), Math.ceil(across) + 1, Math.ceil(down) + 1);
    if (grid.values && across >= 88 && down >= 30 && code !== BLANK) {
      pen.fillStyle = Math.abs(code) > STEPS * 0.6 ? "#fff" : "#000";
      pen.fillText(figure(grid.values[index]), x, y, across - 6);
    }
    if (code === NAN || code === INF) odd.push(index);
  });
  for (const index of odd.length <= MOST_RINGS ? odd : []) {
    for (const [strokeStyle, lineWidth] of [["#fff", 10], [colour(grid.codes[index]), 5]]) {
      Object.assign(pen, { strokeStyle, lineWidth }).beginPath();
      pen.ellipse(...centre(index), Math.max(26, across * 0.6), Math.max(26, down * 0.6), 0, 0, 2 * Math.PI);
      pen.stroke();
    }
  }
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

function cellAt(event, grid) {
  const box = event.target.getBoundingClientRect();
  const shares = [(event.clientY - box.top) / box.height, (event.clientX - box.left) / box.width];
  return shares.map((share, axis) => Math.max(0, Math.min(grid.size[axis] - 1, Math.floor(share * grid.size[axis]))));
}

const elementOf = (grid, [row, column]) => [grid.window[0] + row * grid.step[0], grid.window[2] + column * grid.step[1]];
const isShrunk = (grid) => grid.step[0] * grid.step[1] > 1;

function valueAt(grid, cell) {
  const [at, [row, column]] = [cell[0] * grid.size[1] + cell[1], elementOf(grid, cell)];
  const code = grid.codes[at];
  if (code === BLANK) return "";
  const rough = { [NAN]: "NaN", [INF]: "Inf" }[code] ?? `about ${figure((code / STEPS) * grid.reach)}`;
  const value = grid.values ? Number(grid.values[at].toPrecision(grid.is_double ? 16 : 7)) : rough;
  return `${isShrunk(grid) ? "from " : ""}${indexOf(row * grid.matrix[1] + column, grid.shape)}: ${value}`;
}

// The window around a centre, `factor` times as large as the present one.
function windowAround(grid, centre, factor) {
  const [top, bottom, left, right] = grid.window;
  return [bottom - top, right - left].flatMap((span, axis) => {
    const size = Math.min(grid.matrix[axis], Math.max(8, Math.ceil(span * factor)));
    const start = Math.max(0, Math.min(grid.matrix[axis] - size, Math.round(centre[axis] - size / 2)));
    return [start, start + size];
  });
}

function zoomButtons(grid, go) {
  const [top, bottom, left, right] = grid.window;
  const steps = { "Zoom in": [0, 0, 1 / 4], "Zoom out": [0, 0, 4], "←": [0, -1, 1], "↑": [-1, 0, 1], "↓": [1, 0, 1], "→": [0, 1, 1] };
  return Object.entries(steps).map(([label, [down, across, factor]]) => {
    const centre = [(top + bottom + down * (bottom - top)) / 2, (left + right + across * (right - left)) / 2];
    return make("button", { type: "button", onclick: () => go(centre, factor) }, label);
  });
}

// `zoom` fetches a window of the tensor. A report has none.
function gridView(encoded, label, isSmall, zoom) {
  const grid = decoded(encoded);
  const [top, bottom, left, right] = grid.window;
  const canvas = isSmall ? drawGrid(grid, 500, 400) : drawGrid(grid, 1120, zoom ? 400 : 640);
  canvas.setAttribute("aria-label", `Colour grid of ${label}`);
  const readout = make("span", { class: "kfe-key kfe-readout" }, faint("Point at a cell for its value."));
  canvas.addEventListener("mousemove", (event) => readout.replaceChildren(valueAt(grid, cellAt(event, grid))));
  const go = async (centre, factor) => {
    const focused = [...view.querySelectorAll("button")].indexOf(document.activeElement);
    const next = gridView((await zoom(windowAround(grid, centre, factor))) ?? encoded, label, isSmall, zoom);
    view.replaceWith(next);
    next.querySelectorAll("button")[focused]?.focus();
  };
  if (zoom) canvas.addEventListener("click", (event) => go(elementOf(grid, cellAt(event, grid)), 1 / 4));
  const hasOdd = grid.codes.some((code) => code === NAN || code === INF);
  const extent = `Rows ${top} to ${bottom - 1}, columns ${left} to ${right - 1} of ${grid.matrix.join(" × ")}.`;
  const view = make(
    "div",
    { class: "kfe-stack" },
    bar(...(zoom ? zoomButtons(grid, go) : []), readout),
    canvas,
    bar(figure(-grid.reach), make("span", { class: "kfe-scale" }), figure(grid.reach), hasOdd && faint("green: NaN, black: Inf")),
    faint(extent + (isShrunk(grid) ? " Each cell shows its most extreme value." : "")),
  );
  return view;
}

function statisticsView(found) {
  const pairs = ["min", "max", "mean", "std"].map((name) => [name, found[name] !== null && figure(found[name])]);
  pairs.push(["zeros", found.sparsity !== null && `${figure(100 * found.sparsity)}%`]);
  for (const [label, number] of [["NaN", found.nan], ["Inf", found.inf]]) {
    pairs.push([label, count(number), number ? "kfe-error" : undefined]);
  }
  return facts([...pairs, ["distinct values", found.unique?.map(figure).join(", ")]]);
}

// One tensor, or in a diff both sides and their difference.
function tensorView(path, previews, zoom) {
  if (previews.length === 1 && !previews[0].title) {
    const [{ statistics, grid }] = previews;
    return make("div", { class: "kfe-stack" }, statisticsView(statistics), grid && gridView(grid, path, false, zoom));
  }
  const side = ({ title, statistics, grid }) =>
    make("div", { class: "kfe-stack" }, make("h3", { title }, title), grid && gridView(grid, title, true), statisticsView(statistics));
  return make("div", { class: "kfe-sides" }, ...previews.map(side));
}
