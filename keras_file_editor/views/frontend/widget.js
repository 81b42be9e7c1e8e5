// The editing controls around the viewer, and the requests that they send to the kernel.

const PATIENCE_MS = 3000;

// Each field is [label, value, placeholder], and must be filled in.
function form(label, fields, submit, ...more) {
  const inputs = fields.map(([, value, placeholder]) => make("input", { value, placeholder, required: "", size: 14 }));
  const send = (event) => {
    event.preventDefault();
    if (element.reportValidity()) submit(...inputs.map((input) => input.value.trim()));
  };
  const labelled = inputs.map((input, index) => make("label", {}, fields[index][0], input));
  // A notebook takes Enter for itself before the form would see it.
  const onkeydown = (event) => event.key === "Enter" && isTyping(event) && send(event);
  const element = make("form", { class: "kfe-bar", onsubmit: send, onkeydown }, ...labelled, button(label, send), ...more);
  return element;
}

class Kernel {
  constructor(model, viewer) {
    Object.assign(this, { model, viewer, waiting: new Map(), isBusy: false });
    this.onReply = (reply) => this.waiting.get(reply.id)?.(reply);
  }

  // What to say of a request that takes long. The kernel tells when it starts on one.
  sayWhyLate(hasStarted) {
    const working = "Still working. A large file takes a while, so leave the kernel running.";
    const waiting =
      "The kernel is busy or gone, so this has not been done yet. If a cell is running, wait for it: running this " +
      'cell again would lose the edits. If the kernel was restarted, "The same in Python" below makes them again.';
    this.viewer.say(hasStarted ? working : waiting, hasStarted ? "" : "kfe-error");
  }

  // Resolves to the reply, or to undefined with the reason shown.
  async read(call, ...args) {
    const id = Math.random().toString(36).slice(2);
    let [isLate, hasStarted] = [false, false];
    const timer = setTimeout(() => {
      isLate = true;
      this.sayWhyLate(hasStarted);
    }, PATIENCE_MS);
    const gone = 'The kernel is gone, so this was not done. "The same in Python" below makes the edits again.';
    const reply = await new Promise((resolve) => {
      this.waiting.set(id, (message) => {
        if (!message.has_started) return resolve(message);
        hasStarted = true;
        if (isLate) this.sayWhyLate(true);
      });
      this.model.send({ id, call, arguments: args, version: this.viewer.state.version });
    }).catch(() => ({ error: gone }));
    clearTimeout(timer);
    this.waiting.delete(id);
    if (reply.error || isLate) this.viewer.say(reply.error, "kfe-error");
    return reply.error ? undefined : reply;
  }

  // The same for what changes something. Only one is under way at a time.
  async ask(call, ...args) {
    if (this.isBusy) return undefined;
    this.isBusy = true;
    this.viewer.say("Working…");
    const reply = await this.read(call, ...args);
    this.isBusy = false;
    if (reply) this.viewer.say(reply.notes.join("\n"), "kfe-warning");
    return reply;
  }
}

// Edits of the model itself. One that would lose weights is only done once the user accepts that.
// `typed` gives the fields' values, so that accepting applies what they say by then.
async function editModel(kernel, call, layer, typed = () => [], allow = []) {
  const reply = await kernel.ask("edit_model", call, layer, typed(), allow);
  const losses = reply?.result.allow;
  if (!losses) return reply && kernel.viewer.say([reply.result.text, ...reply.notes].join("\n"));
  const afresh = [...new Set(losses.map((loss) => (loss === "resize" ? "initialize" : loss)))];
  const accept = (kinds) => button(`Do it, accepting: ${kinds.join(", ")}`, () => editModel(kernel, call, layer, typed, kinds));
  kernel.viewer.say(reply.result.text, "kfe-warning", accept(losses), ...(losses.includes("resize") ? [accept(afresh)] : []));
}

function editForm(kernel, label, fields, call, layer = "") {
  const typed = () => [...element.querySelectorAll("input")].map((input) => input.value.trim());
  const element = form(label, fields, () => editModel(kernel, call, layer, typed));
  return element;
}

function switchesOf(layer, kernel) {
  const checkbox = ([name, value]) => {
    const onclick = (event) => {
      event.preventDefault(); // It shows the new value once the edit is done.
      editModel(kernel, "update_layer", layer.full_name, () => [name, value === "True" ? "False" : "True"]);
    };
    return make("label", {}, make("input", { type: "checkbox", checked: value === "True" ? "" : undefined, onclick }), name);
  };
  return bar(...layer.settings.filter(([, value]) => value === "True" || value === "False").map(checkbox));
}

function modelForms({ layer, weights }, kernel) {
  const [heading, name] = [make("h3", {}, "Change the model"), layer.full_name];
  if (layer.class === "InputLayer") {
    const shape = [["Input shape", layer.output_shape.replace(/[()]/g, ""), "None, 224, 224, 3"]];
    return [heading, editForm(kernel, "Set input shape", shape, "set_input_shape", name)];
  }
  const cutAt = (_, call) => button(`Cut at call ${call + 1}`, () => editModel(kernel, "extract", `${name}:${call}`));
  const cuts = layer.calls > 1 ? Array.from({ length: layer.calls }, cutAt) : [button("Cut here", () => editModel(kernel, "extract", name))];
  return [
    heading,
    editForm(kernel, "Change setting", [["Setting", "", "activation"], ["Value", "", "relu"]], "update_layer", name),
    switchesOf(layer, kernel),
    bar(button("Remove layer", () => editModel(kernel, "remove_layer", name)), ...cuts, faint("Cutting makes this layer the model's output.")),
    weights.length > 0 && editForm(kernel, "Delete channels", [["Channels", "", "0, 3"]], "delete_channels", name),
  ];
}

function wholeModelForms(kernel) {
  const other = make("input", { placeholder: "other.keras", size: 24 });
  const join = (label, call) => button(label, () => editModel(kernel, call, "", () => [other.value.trim()]));
  return [
    make("h3", {}, "Change the whole model"),
    editForm(kernel, "Prune", [["Share of the channels", "", "0.3"]], "prune"),
    bar(
      button("Fold BatchNormalization", () => editModel(kernel, "fold_batch_norm", "")),
      button("Put the channels last", () => editModel(kernel, "to_channels_last", "")),
    ),
    make("h3", {}, "Join it with another"),
    make("label", {}, "Other model", other),
    bar(join("Put it in front", "prepend"), join("Put it behind", "append"), join("Average the weights", "average"), join("Make an ensemble", "ensemble")),
  ];
}

function storageForms(item, kernel) {
  if (item.isUnstored) return [];
  if (item.isWeight) {
    const place = [`/${item.parent.path}`, item.label];
    const remove = button("Delete", () => kernel.ask("delete_weight", ...place));
    return [form("Change key", [["Storage key", item.label]], (key) => kernel.ask("rename_weight", ...place, key), remove)];
  }
  const place = `/${item.path}`;
  const weight = [["Weight key", String(item.weights.length)], ["Shape", "", "64, 10"]];
  return [
    make("h3", {}, "Change what is stored"),
    form("Rename layer", [["Layer name", item.name ?? ""]], (name) => kernel.ask("rename_layer", place, name)),
    faint("What the model calls it, as in get_layer. The file loads as before."),
    form("Change key", [["Storage key", item.label.split("/").pop()]], (key) => kernel.ask("rename_object", place, key)),
    faint("Where Keras looks for its weights. Changing it changes which model the file fits."),
    form("Add weight", weight, (key, shape) => kernel.ask("add_weight", item.path, key, shape)),
    bar(button("Delete", () => kernel.ask("delete_object", place))),
  ];
}

function render({ model, el }) {
  async function previewRepair(hints = {}) {
    const advice = (await kernel.ask("plan_repair", hints))?.result;
    if (!advice) return;
    const losses = advice.plan?.losses ?? [];
    const label = losses.length ? `Apply, accepting: ${losses.join(", ")}` : "Apply";
    const apply = advice.can_apply && bar(button(label, () => kernel.ask("repair", losses, hints)));
    viewer.select(null);
    viewer.showDetail(apply, adviceView(advice, previewRepair));
  }

  function addLayer() {
    const fields = [["Path", "", "layers/dense_2"], ["Weight key", "0"], ["Shape", "", "64, 10"]];
    const note = faint("The new layer starts with one weight of zeros.");
    viewer.showDetail(note, form("Add", fields, (...values) => kernel.ask("add_layer", ...values)));
  }

  async function save(name, isSure = false) {
    const reply = await kernel.ask("save", name, isSure);
    if (reply?.result) viewer.say(reply.result, "kfe-warning", button("Save anyway", saveAnyway));
    else if (reply) viewer.say([`Saved ${name}.`, ...reply.notes].join("\n"));
  }

  // The name may have been changed since the warning.
  const saveAnyway = () => saveForm.reportValidity() && save(saveForm.querySelector("input").value.trim(), true);

  const viewer = new Viewer(el, {
    preview: async (path) => (await kernel.read("preview", path))?.result,
    zoom: async (path, window) => (await kernel.read("grid", path, window))?.result,
    actions: (item) => [...(item.layer ? modelForms(item, kernel) : []), ...storageForms(item, kernel)],
    choose: previewRepair,
  });
  const kernel = new Kernel(model, viewer);
  const undo = button("Undo", () => kernel.ask("undo"));
  const code = make("pre", { "aria-label": "The same in Python", tabindex: 0 });
  const wholeModel = button("Whole model", () => viewer.showDetail(...wholeModelForms(kernel)));
  viewer.bar.append(button("Add layer", addLayer), wholeModel, button("Preview repair", () => previewRepair()), undo);
  const saveForm = form("Save", [["Save as", "", "new.keras"]], save);
  viewer.bar.append(saveForm);
  viewer.root.append(make("details", {}, make("summary", {}, "The same in Python"), code));
  viewer.listenForSearch(viewer.root);
  // Outside a text field, a notebook takes x, dd and m as commands for the cell.
  viewer.root.setAttribute("data-lm-suppress-shortcuts", "true");
  viewer.root.addEventListener("keydown", (event) => event.stopPropagation());

  const update = () => {
    const [state, hadFocus] = [model.get("state"), viewer.root.contains(document.activeElement)];
    if (state.version !== viewer.state?.version && !kernel.isBusy) viewer.say("");
    viewer.show(state);
    code.textContent = state.code;
    undo.disabled = !state.undo;
    undo.title = state.undo ? `Take back ${state.undo}` : "";
    if (hadFocus && document.activeElement === undo && undo.disabled) viewer.root.focus({ preventScroll: true });
  };
  model.on("msg:custom", kernel.onReply);
  model.on("change:state", update);
  update();
  return () => {
    model.off("msg:custom", kernel.onReply);
    model.off("change:state", update);
  };
}

export default { render };
