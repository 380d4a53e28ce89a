// Every page works without this. It adds the theme switch, confirmations and shortcuts.
"use strict";

const root = document.documentElement;
const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const FIELD = "input:not([type=checkbox], [type=hidden]), select, textarea";
const THEME = "afterwork-theme";

// This runs before the first paint, so that the other theme never flashes.
if (localStorage.getItem(THEME)) root.dataset.theme = localStorage.getItem(THEME);

function switchTheme() {
  const dark = root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  root.dataset.theme = dark ? "light" : "dark";
  localStorage.setItem(THEME, root.dataset.theme);
}

function moveAmongRows(by) {
  const rows = all("[data-row]");
  const current = rows.findIndex((link) => link.closest("tr").contains(document.activeElement));
  rows[Math.max(0, Math.min(rows.length - 1, current + by))]?.focus();
}

let going = false;
document.addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || event.target.matches(FIELD)) return;
  const shortcuts = {
    "/": () => document.getElementById("find")?.focus(),
    "?": () => document.getElementById("shortcuts")?.togglePopover(),
    j: () => moveAmongRows(1),
    k: () => moveAmongRows(-1),
    x: () => document.activeElement.closest("tr")?.querySelector("[name=id]")?.click(),
  };
  const page = going && all("[data-key]").find((link) => link.dataset.key === event.key);
  const act = page ? () => page.click() : shortcuts[event.key];
  going = event.key === "g";
  if (act) {
    event.preventDefault();
    act();
  }
});

document.addEventListener("click", ({ target }) => {
  if (target.closest("[data-switch-theme]")) switchTheme();
  if (target.closest("[data-back]")) history.back();
});

function showTicks() {
  const ticked = all("[name=id]:checked").length;
  all("[data-selected]").forEach((output) => (output.value = `${ticked} selected`));
  all("[data-select-all]").forEach((box) => (box.checked = ticked === all("[name=id]").length));
}

document.addEventListener("input", ({ target }) => {
  if (target.matches("[data-select-all]")) all("[name=id]").forEach((box) => (box.checked = target.checked));
  showTicks();
});

document.addEventListener("submit", (event) => {
  const form = event.target;
  const question = event.submitter?.dataset.confirm ?? form.dataset.confirm;
  if (question && !confirm(question)) event.preventDefault();
  if ("tidy" in form.dataset) {
    // Leaves the blank fields out of the URL.
    event.preventDefault();
    const query = new URLSearchParams([...new FormData(form)].filter(([, value]) => value.trim())).toString();
    location.assign(form.action + (query && `?${query}`));
  }
});

// "toggle" does not bubble, so it is caught on its way down.
document.addEventListener(
  "toggle",
  ({ target }) => target.matches(":popover-open") && target.querySelector(FIELD)?.focus(),
  true,
);
