// What is wrong, and what to do: the verdict, the repair plan and the findings.

const FINDINGS_AT_ONCE = 200;

function verdictView(verdict) {
  return make(
    "div",
    { class: `kfe-verdict kfe-${verdict.level}` },
    make("strong", {}, verdict.title),
    verdict.lead && make("span", {}, verdict.lead),
    verdict.question && faint(verdict.question),
  );
}

function codeView(words) {
  return make("div", { class: "kfe-code" }, make("pre", { tabindex: 0 }, words), copyButton("Copy", () => words));
}

function table(headings, rows) {
  const wide = { colspan: headings.length, class: "kfe-reason" };
  const row = (tag, cells) => make("tr", {}, ...cells.map((cell) => make(tag, cells.length > 1 ? {} : wide, cell)));
  return make("div", { class: "kfe-table" }, make("table", {}, row("th", headings), ...rows.map((cells) => row("td", cells))));
}

// Beside two long paths, a reason would have no room.
const withItsReasonBelow = (cells) => [cells.slice(0, -1), cells.slice(-1)];

function planView(plan) {
  return make(
    "div",
    { class: "kfe-stack" },
    make("h3", {}, "Repair plan"),
    plan.rows.length > 0 && table(plan.headings.slice(0, -1), plan.rows.flatMap(withItsReasonBelow)),
    !plan.has_steps && make("div", {}, "Nothing to repair."),
    ...plan.notes.map((note) => make("div", {}, note)),
  );
}

// `choose` settles the tie. A report shows the command instead.
function answersView(answers, choose) {
  const answerView = (answer, index) => [
    bar(make("h3", {}, `Answer ${index + 1}`), choose && button(`Choose answer ${index + 1}`, () => choose(answer.hints))),
    table(["In the file", "In the model"], answer.rows),
    !choose && codeView(answer.command),
  ];
  return make("div", { class: "kfe-stack" }, ...answers.flatMap(answerView));
}

// For a tie with more answers than are shown: a choice of partner for each saved layer.
function ownPairingView({ rows, given, command }, choose) {
  const result = make("div");
  const picked = () => rows.map((row, index) => row.choices[menus[index].selectedIndex]);
  const update = () => {
    const targets = picked().flatMap((choice) => choice.target ?? []);
    const hints = Object.fromEntries(picked().map((choice, index) => [rows[index].source, choice.target]));
    if (!targets.length) result.replaceChildren(faint("Choose the layer of the model that each saved layer goes into."));
    else if (new Set(targets).size < targets.length) result.replaceChildren(faint("Two saved layers go into the same layer."));
    else if (choose) result.replaceChildren(button("Use this pairing", () => choose({ ...given, ...hints })));
    else result.replaceChildren(codeView(command.before + picked().map((choice) => choice.hint).join(command.between) + command.after));
  };
  const menu = (row) => make("select", { "aria-label": row.label, onchange: update }, ...row.choices.map((each) => make("option", {}, each.label)));
  const menus = rows.map(menu);
  update();
  const pairs = table(["In the file", "In the model"], rows.map((row, index) => [row.label, menus[index]]));
  return make("div", { class: "kfe-stack" }, make("h3", {}, "Pair the layers yourself"), pairs, result);
}

function adviceView(advice, choose) {
  return make(
    "div",
    { class: "kfe-stack" },
    advice.outlook && make("div", { class: "kfe-lines" }, advice.outlook),
    advice.command && codeView(advice.command),
    advice.plan && planView(advice.plan),
    advice.answers.length > 0 && answersView(advice.answers, choose),
    advice.own_pairing && ownPairingView(advice.own_pairing, choose),
  );
}

// `open` goes to a finding's layer or tensor.
function findingsView(marks, open) {
  const view = make("div", { class: "kfe-findings" });
  const finding = (mark) =>
    make(
      "button",
      { type: "button", class: "kfe-finding", onclick: onFirstClick(() => open(mark)) },
      badge(mark.level),
      mark.layer && make("strong", {}, ` ${mark.layer}`),
      make("span", { class: "kfe-key" }, ` ${mark.path} `),
      mark.message,
    );
  const showFrom = (start) => {
    const stop = Math.min(marks.length, start + FINDINGS_AT_ONCE);
    const shown = marks.slice(start, stop).map(finding);
    const more = bar(
      faint(`${count(stop)} of ${count(marks.length)} are shown.`),
      button(`Show ${count(Math.min(FINDINGS_AT_ONCE, marks.length - stop))} more`, () => {
        more.remove();
        showFrom(stop)[0].focus();
      }),
    );
    view.append(...shown, ...(stop < marks.length ? [more] : []));
    return shown;
  };
  showFrom(0);
  return view;
}
