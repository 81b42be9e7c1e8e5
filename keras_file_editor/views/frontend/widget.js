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
function modelForms(item, kernel) {
  const edit = async (call, args, allow = []) => {
    const reply = await kernel.ask("edit_model", call, item.layer.full_name, args, allow);
    const losses = reply?.result.allow;
    if (!losses) return reply && kernel.viewer.say([reply.result.text, ...reply.notes].join("\n"));
    const accept = button(`Do it, accepting: ${losses.join(", ")}`, () => edit(call, args, losses));
    kernel.viewer.say(reply.result.text, "kfe-warning", accept);
  };
  const heading = make("h3", {}, "Change the model");
  if (item.layer.class === "InputLayer") {
    const shape = [["Input shape", item.layer.output_shape.replace(/[()]/g, ""), "None, 224, 224, 3"]];
    return [heading, form("Set input shape", shape, (sizes) => edit("set_input_shape", [sizes]))];
  }
  const setting = [["Setting", "", "activation"], ["Value", "", "relu"]];
  return [
    heading,
    form("Change setting", setting, (name, value) => edit("update_layer", [name, value])),
    bar(
      button("Remove layer", () => edit("remove_layer", [])),
      button("Cut here", () => edit("extract", [])),
      faint("Cutting makes this layer the model's output."),
    ),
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
  viewer.bar.append(button("Add layer", addLayer), button("Preview repair", () => previewRepair()), undo);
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
