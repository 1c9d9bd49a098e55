// The review page. Names and paths are the user's, so they reach the page only as text, never as markup.
"use strict";

const data = JSON.parse(document.getElementById("data").textContent);
const $ = (selector, root = document) => root.querySelector(selector);
const STORAGE_KEY = `dino-extend review ${data.file.review}`;
const ZOOM = 2.2; // a close-up's side, over that of its box

// A question is a suspect, or one proposed box in an image of the pool.
data.suspects.forEach((suspect, at) => Object.assign(suspect, { id: `s${at}`, score: suspect.suspicion }));
data.pool.forEach((image, at) => {
  image.id = `p${at}`;
  image.questions = image.proposals.map((proposal, rank) => (
    { id: `p${at}.${rank}`, label: null, proposal, score: proposal.score, owner: image }
  ));
});

// `answers` has true or false by question id. `complete` has, by image id, the threshold at which it was marked.
const work = { answers: {}, complete: {}, thresholds: data.thresholds, isSaved: true, ...stored() };
const view = { tab: "mistakes", kind: $("[data-kind]").dataset.kind, name: "", current: null };
const undoStack = [];

function stored() {
  try {
    return JSON.parse(localStorage.getItem(STORAGE_KEY));
  } catch {
    return null; // some browsers give a local file no storage
  }
}

function store() {
  try {
    localStorage.setItem(STORAGE_KEY, JSON.stringify(work));
  } catch {
    // Leaving the page still asks first.
  }
}

// What is shown

const isOfClass = (...boxes) => !view.name || boxes.some((box) => box?.class === view.name);
const isShown = (question, threshold) => question.id in work.answers || question.score >= threshold;
// A complete image keeps the boxes with which it was judged. The class filter hides none, or they would seem missing.
const questionsOf = (image) => image.questions.filter((one) => isShown(one, work.complete[image.id] ?? work.thresholds.pool));
const shown = {
  mistakes: () => data.mistakes.filter((one) => one.kind === view.kind && isOfClass(one.label, one.detection)),
  suspects: () => data.suspects.filter((one) => isShown(one, work.thresholds.suspects) && isOfClass(one.label, one.proposal)),
  pool: () => data.pool.filter((image) => isOfClass(...questionsOf(image).map((one) => one.proposal))),
};

// Where the keys can be: each question, and each image of the pool after its boxes, which asks if it is complete.
function stops() {
  if (view.tab === "pool") return shown.pool().flatMap((image) => [...questionsOf(image), image]);
  return view.tab === "suspects" ? shown.suspects() : [];
}

// Elements

function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter(Boolean));
  return node;
}

function placed(node, [left, top, right, bottom], [x, y, farX, farY]) {
  const across = 100 / (farX - x), down = 100 / (farY - y);
  const sides = { left: (left - x) * across, top: (top - y) * down, width: (right - left) * across, height: (bottom - top) * down };
  for (const [side, percent] of Object.entries(sides)) node.style[side] = `${percent}%`;
  return node;
}

function stage(entry, region, boxes, className = "stage") {
  const image = placed(element("img", { src: entry.url, alt: "", loading: "lazy" }), entry.window, region);
  const inner = element("div", { className: "view" }, image, ...boxes);
  inner.style.setProperty("--aspect", (region[2] - region[0]) / (region[3] - region[1]));
  return element("div", { className }, inner);
}

const outline = (box, className, region) => box && placed(element("span", { className }), box.box, region);
const fileName = (entry) => element("small", { title: entry.image }, entry.name);

function cropCard(entry, title, ...rest) {
  const boxes = [
    ...entry.nearby.map((box) => outline({ box }, "box other", entry.window)),
    outline(entry.label, "box", entry.window),
    outline(entry.proposal ?? entry.detection, "box model", entry.window),
  ];
  const caption = element("figcaption", {}, element("b", { title }, title), fileName(entry));
  return element("figure", { className: "item" }, stage(entry, entry.window, boxes), caption, ...rest);
}

function button(text, className, isPressed, onclick) {
  const node = element("button", { className, onclick }, text);
  if (isPressed !== null) node.setAttribute("aria-pressed", isPressed);
  return node;
}

function choices(question) {
  const given = work.answers[question.id];
  const choice = (text, value) => button(text, text.toLowerCase(), given === value, () => answer([question], given === value ? undefined : value));
  return element("div", { className: "choices" }, choice("Accept", true), choice("Reject", false));
}

function suspectCard(suspect) {
  const { label, proposal } = suspect;
  const title = {
    missing: () => `Add this ${proposal.class}?`,
    misplaced: () => `Move this ${label.class}?`,
    misnamed: () => `Rename ${label.class} to ${proposal.class}?`,
    spurious: () => `Remove this ${label.class}?`,
  }[suspect.kind]();
  const card = cropCard(suspect, title, choices(suspect));
  $("small", card).prepend(`${suspect.score.toFixed(2)} · `);
  $(".stage", card).onclick = () => moveTo(suspect, false);
  return card;
}

function colored(node, name) {
  node.style.setProperty("--color", data.colors[data.file.classes.indexOf(name)]);
  return node;
}

function classKeys(questions) {
  const names = [...new Set(questions.map((one) => one.proposal.class))];
  return element("p", { className: "legend" }, ...names.map((name) => element("span", {}, colored(element("i", { className: "key" }), name), name)));
}

function closeUp(image, proposal) {
  const [left, top, right, bottom] = proposal.box, [, , width, height] = image.window;
  const wide = Math.min(width, Math.max(64, ZOOM * (right - left), (ZOOM * (bottom - top) * 4) / 3)), high = Math.min(height, 0.75 * wide);
  const x = Math.max(0, Math.min((left + right - wide) / 2, width - wide)), y = Math.max(0, Math.min((top + bottom - high) / 2, height - high));
  const region = [x, y, x + wide, y + high];
  return stage(image, region, [outline(proposal, "box model", region)]);
}

function poolCard(image) {
  const questions = questionsOf(image), open = questions.filter((one) => !(one.id in work.answers));
  const chosen = view.current?.owner === image ? view.current : view.current === image ? null : open[0];
  const area = ({ proposal: { box } }) => (box[2] - box[0]) * (box[3] - box[1]);
  // Small boxes come last, so that they can be clicked inside large ones.
  const boxes = [...questions].sort((one, other) => area(other) - area(one)).map((question) => {
    const state = { true: "accepted", false: "rejected" }[work.answers[question.id]] ?? "open";
    const node = button("", `box ${state} ${question === chosen ? "chosen" : ""}`, null, () => moveTo(question, false));
    Object.assign(node, { title: `${question.proposal.class}, ${question.score.toFixed(2)}`, tabIndex: -1 });
    return placed(colored(node, question.proposal.class), question.proposal.box, image.window);
  });
  const accepted = questions.filter((one) => work.answers[one.id]).length;
  const title = chosen ? `${chosen.proposal.class}, ${chosen.score.toFixed(2)}` : "Is any object missing?";
  const counts = `${accepted} accepted, ${questions.length - open.length - accepted} rejected, ${open.length} open`;
  const rest = (text, value) => button(text, "", null, () => answer(open, value));
  const tick = element("input", { type: "checkbox", checked: image.id in work.complete, onchange: () => toggleComplete(image) });
  const panel = element("div", { className: "panel" },
    chosen ? closeUp(image, chosen.proposal) : element("span"),
    element("figcaption", {}, element("b", { title }, title), element("small", {}, counts), fileName(image)),
    chosen && choices(chosen),
    open.length > 1 && element("div", { className: "choices" }, rest("Accept the rest", true), rest("Reject the rest", false)),
    element("label", { className: "complete" }, tick, "Complete: nothing is missing"),
    classKeys(questions));
  return element("figure", { className: "item" }, stage(image, image.window, boxes, "stage whole"), panel);
}

// Drawing

const cardOf = { mistakes: (entry) => cropCard(entry, entry.caption), suspects: suspectCard, pool: poolCard };
const entryOf = (stop) => stop?.owner ?? stop;
let cards = new Map();

function drawCard(entry) {
  const card = cardOf[view.tab](entry);
  card.classList.toggle("current", entry === entryOf(view.current));
  cards.get(entry)?.replaceWith(card);
  cards.set(entry, card);
  return card;
}

function redraw(...changed) {
  for (const entry of new Set(changed.map(entryOf))) if (cards.has(entry)) drawCard(entry);
  const count = Object.keys(work.answers).length + Object.keys(work.complete).length;
  Object.assign($("#save"), { disabled: !count && work.isSaved, textContent: count ? `${work.isSaved ? "Saved" : "Save"} ${count}` : "Save" });
}

function drawAll() {
  const all = stops(), threshold = work.thresholds[view.tab];
  if (!all.includes(view.current)) view.current = all.find((one) => !(one.id in work.answers || one.id in work.complete || entryOf(one).id in work.complete)) ?? all[0];
  cards = new Map();
  const counts = { mistakes: data.mistakeCount, suspects: shown.suspects().length, pool: shown.pool().length };
  for (const tab of document.querySelectorAll("[data-tab]")) {
    const name = tab.dataset.tab;
    tab.setAttribute("aria-pressed", name === view.tab);
    $(".count", tab).textContent = counts[name].toLocaleString("en");
    $(`#${name}`).hidden = name !== view.tab;
    $(`#${name} .list-of`).replaceChildren(...(name === view.tab ? shown[name]().map(drawCard) : []));
  }
  for (const kind of document.querySelectorAll("[data-kind]")) kind.setAttribute("aria-pressed", kind.dataset.kind === view.kind);
  $("#slider").hidden = threshold === undefined;
  $("#threshold").value = threshold;
  $("#slider output").textContent = threshold?.toFixed(2);
  Object.assign($("#empty"), { hidden: cards.size > 0, textContent: whyEmpty() });
  redraw();
}

function whyEmpty() {
  if (view.tab === "mistakes") return `There are none${view.name ? " of this class" : ""}.`;
  if (data[view.tab].length) return `Nothing is shown. Lower the threshold${view.name ? ", or choose another class" : ""}.`;
  return view.tab === "pool" ? "Run review with --pool and unlabelled images or video, to see which to label." : "No label is suspect.";
}

// Actions

function moveTo(stop, scrolls = true) {
  const before = view.current;
  view.current = stop ?? before;
  redraw(before, view.current);
  if (scrolls) cards.get(entryOf(view.current))?.scrollIntoView({ block: "nearest" });
}

function step(by) {
  const all = stops();
  moveTo(all[all.indexOf(view.current) + by]);
}

function stepImage(by) {
  const images = shown.pool(), image = images[images.indexOf(entryOf(view.current)) + by];
  if (image) moveTo(questionsOf(image)[0] ?? image);
}

function change(stop, edit) {
  undoStack.push({ tab: view.tab, stop, answers: { ...work.answers }, complete: { ...work.complete } });
  edit();
  work.isSaved = false;
  $("#saved").hidden = true;
  store();
}

function answer(questions, value, scrolls = false) {
  if (!questions.length) return;
  const all = stops(), last = questions.at(-1);
  change(questions[0], () => questions.forEach(({ id }) => (value === undefined ? delete work.answers[id] : (work.answers[id] = value))));
  const next = all.slice(all.indexOf(last) + 1).find((one) => !(one.id in work.answers));
  moveTo(value === undefined ? last : (next ?? last), scrolls);
  redraw(last);
}

function toggleComplete(image) {
  change(image, () => (image.id in work.complete ? delete work.complete[image.id] : (work.complete[image.id] = work.thresholds.pool)));
  moveTo(image, false);
}

function undo() {
  if (!undoStack.length) return;
  const { tab, stop, answers, complete } = undoStack.pop();
  Object.assign(work, { answers, complete, isSaved: false });
  Object.assign(view, { tab, current: stop });
  store();
  drawAll();
  moveTo(view.current);
}

function decisionsFile() {
  const decision = ({ id, kind, label, proposal }) => (
    { kind: kind ?? "new", label, proposal: proposal && { ...proposal, model_labelled: true }, accepted: work.answers[id] ?? null }
  );
  const labelled = new Map();
  for (const suspect of data.suspects.filter(({ id }) => id in work.answers)) {
    const { image, sha256 } = suspect;
    if (!labelled.has(sha256)) labelled.set(sha256, { image, sha256, decisions: [] });
    labelled.get(sha256).decisions.push(decision(suspect));
  }
  const pool = data.pool.map((entry) => {
    const { image, sha256, exported } = entry, complete = entry.id in work.complete;
    return { image, sha256, exported, complete, decisions: questionsOf(entry).filter(({ id }) => complete || id in work.answers).map(decision) };
  });
  return { ...data.file, images: [...labelled.values(), ...pool.filter((one) => one.complete || one.decisions.length)] };
}

let handle = null; // of the file that the person chose, so that saving again replaces it

async function save() {
  const name = data.saveAs.split(/[\\/]/).pop(), text = `${JSON.stringify(decisionsFile(), null, 1)}\n`;
  try {
    handle ??= await window.showSaveFilePicker({ suggestedName: name });
    const file = await handle.createWritable();
    await file.write(text);
    await file.close();
    $("#saved-title").textContent = `Saved ${handle.name}.`;
  } catch (error) {
    handle = null;
    if (error.name === "AbortError") return;
    // Firefox, Safari and phones can only download.
    element("a", { href: URL.createObjectURL(new Blob([text], { type: "application/json" })), download: name }).click();
    $("#saved-title").textContent = `Downloaded ${name}. If there are several, the newest has every decision.`;
  }
  work.isSaved = true;
  store();
  redraw();
  $("#saved").hidden = false;
  window.scrollTo(0, 0);
}

function onKey(event) {
  const key = event.key.toLowerCase(), stop = view.current, image = view.tab === "pool" && entryOf(stop);
  // A list or a slider that has the focus keeps its arrows.
  if (event.ctrlKey || event.metaKey || event.altKey || (key.startsWith("arrow") && event.target.matches("select, [type=range]"))) return;
  const decide = (value) => {
    if (image && event.shiftKey) answer(questionsOf(image).filter(({ id }) => !(id in work.answers)), value, true);
    else if (stop && stop !== image) answer([stop], value, true);
  };
  const complete = () => {
    toggleComplete(image);
    if (image.id in work.complete) stepImage(1);
  };
  const onImage = image ? { c: complete, n: () => stepImage(1), p: () => stepImage(-1) } : {};
  const onStop = stop ? { a: () => decide(true), r: () => decide(false), arrowright: () => step(1), arrowleft: () => step(-1) } : {};
  const action = { u: undo, s: () => $("#save").click(), ...onStop, ...onImage }[key];
  if (typeof action !== "function") return;
  event.preventDefault();
  if (!event.repeat || key.startsWith("arrow")) action(); // a held key must not decide on boxes unseen
}

function show(changes) {
  Object.assign(view, changes);
  drawAll();
}

$("#class").append(...data.file.classes.map((name) => element("option", { value: name }, name)));
$("#class").onchange = (event) => show({ name: event.target.value });
$("#threshold").oninput = (event) => {
  work.thresholds[view.tab] = event.target.valueAsNumber;
  store();
  drawAll();
};
$("#threshold").onpointerup = (event) => event.target.blur();
$("#save").onclick = save;
for (const tab of document.querySelectorAll("[data-tab]")) tab.onclick = () => (show({ tab: tab.dataset.tab }), window.scrollTo(0, 0));
for (const kind of document.querySelectorAll("[data-kind]")) kind.onclick = () => show({ kind: kind.dataset.kind });
document.addEventListener("keydown", onKey);
window.addEventListener("beforeunload", (event) => work.isSaved || event.preventDefault());
drawAll();
