// The editing controls around the viewer in app.js, which comes before this in one module.

function form(label, fields, submit) {
  const inputs = fields.map(([name, value]) =>
    make("input", { "aria-label": name, placeholder: name, value, size: 14 }),
  );
  const onsubmit = (event) => {
    event.preventDefault();
    submit(...inputs.map((input) => input.value.trim()));
  };
  // A notebook takes Enter for itself before the form would see it.
  for (const input of inputs) {
    input.addEventListener("keydown", (event) => event.key === "Enter" && onsubmit(event));
  }
  return make("form", { class: "kfe-bar", onsubmit }, ...inputs, make("button", {}, label));
}

function render({ model, el }) {
  const waiting = new Map();
  const onReply = (reply) => {
    waiting.get(reply.id)?.(reply);
    waiting.delete(reply.id);
  };
  // Resolves to undefined, with the reason shown, if the editor refuses.
  async function ask(call, ...args) {
    const id = Math.random().toString(36).slice(2);
    const reply = await new Promise((resolve) => {
      waiting.set(id, resolve);
      model.send({ id, call, arguments: args });
    });
    if (reply.error) viewer.say(reply.error, "kfe-error");
    else if (call !== "preview" && call !== "grid") viewer.say(reply.notes.join("\n"), "kfe-warning");
    return reply.error ? undefined : reply;
  }

  function actions(item) {
    const [place, key] = [`/${item.path}`, item.label.split("/").pop()];
    if (item.isWeight) {
      const owner = `/${item.parent.path}`;
      const rename = form("Rename", [["New key", item.label]], (to) => ask("rename_weight", owner, item.label, to));
      rename.append(button("Delete", () => ask("delete_weight", owner, item.label)));
      return [rename];
    }
    const rename = form("Rename", [["New key", key]], (to) => ask("rename_object", place, to));
    rename.append(button("Delete", () => ask("delete_object", place)));
    const weight = [["Weight key", String(item.weights.length)], ["Shape", ""]];
    return [
      rename,
      form("Set layer name", [["Layer name", item.name ?? ""]], (to) => ask("rename_layer", place, to)),
      form("Add weight", weight, (name, shape) => ask("add", item.path, name, shape)),
    ];
  }

  async function previewRepair() {
    const plan = (await ask("plan_repair"))?.result;
    if (!plan) return;
    const label = plan.losses.length ? `Apply, accepting: ${plan.losses.join(", ")}` : "Apply";
    const apply = plan.is_needed ? [button(label, () => ask("repair", plan.losses))] : [];
    viewer.detail.replaceChildren(make("pre", {}, plan.text), ...apply);
  }

  function addLayer() {
    const fields = [["Path", "layers/"], ["Weight key", "0"], ["Shape", ""]];
    const note = make("div", {}, faint("The new layer starts with one weight of zeros."));
    viewer.detail.replaceChildren(note, form("Add", fields, (...values) => ask("add", ...values)));
  }

  async function save(name) {
    const reply = await ask("save", name);
    if (reply) viewer.say([`Saved ${name}.`, ...reply.notes].join("\n"));
  }

  const viewer = new Viewer(el, {
    preview: async (path) => (await ask("preview", path))?.result,
    zoom: async (path, window) => (await ask("grid", path, window))?.result,
    actions,
  });
  const undo = button("Undo", () => ask("undo"));
  const code = make("pre", { "aria-label": "The same in Python", tabindex: 0 });
  viewer.bar.append(button("Add layer", addLayer), button("Preview repair", previewRepair), undo);
  viewer.bar.append(form("Save", [["New file name", ""]], save));
  viewer.root.append(code);

  const update = () => {
    const state = model.get("state");
    viewer.show(state);
    code.textContent = state.code;
    code.scrollTop = code.scrollHeight;
    undo.disabled = !state.can_undo;
  };
  model.on("msg:custom", onReply);
  model.on("change:state", update);
  update();
  return () => {
    model.off("msg:custom", onReply);
    model.off("change:state", update);
  };
}

export default { render };
