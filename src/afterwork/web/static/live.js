// Keeps a page up to date. Idiomorph changes only what differs, and tells rows apart by their ids, so focus, ticks,
// selected text, open sections and scrolling stay with their row.
"use strict";

const LATE_MS = 8000;
const GIVE_UP_MS = 30000;
// A page that is slow to make rests so many times as long, since the database may be in trouble already.
const REST = 4;
const AIMING_MS = 2000;
const PLACE = "afterwork-place";

// An id as an attribute, because a form with a field named "id" hides the property.
const idOf = (element) => element?.getAttribute("id");
const meaningOf = (button) => `${button.form?.getAttribute("action")} ${button.textContent}`;
const topOf = (element) => element.getBoundingClientRect().top;
const isPaused = () => root.dataset.updates === "paused";

// "live", "held" while an update waits for the user, or "down". The mark shows it.
function report(state) {
  if (!isPaused()) root.dataset.updates = state;
}

function selectedRange(main) {
  const selection = getSelection();
  return !selection.isCollapsed && selection.getRangeAt(0).intersectsNode(main) ? selection.getRangeAt(0) : null;
}

let aimingUntil = 0;
document.addEventListener("pointermove", () => (aimingUntil = Date.now() + AIMING_MS));

// Whether the fresh page lacks what is in use, or may put another row's button under the pointer.
function wouldDisturb(main, fresh) {
  const twinOf = (element) => fresh.getElementById(idOf(element.closest("[id]") ?? main));
  if (all("td input:checked, td :focus-visible, :popover-open", main).some((element) => !twinOf(element))) return true;
  const pointed = matchMedia("(hover: hover)").matches && main.querySelector("td :is(button, input):hover")?.closest("tr");
  if (pointed && (Date.now() < aimingUntil || twinOf(pointed)?.rowIndex !== pointed.rowIndex)) return true;
  const range = selectedRange(main);
  const around = range?.commonAncestorContainer;
  return !!range && !twinOf(around.closest ? around : around.parentElement)?.textContent.includes(range.toString());
}

function isEdited(field) {
  if (field.matches("select")) return field.selectedIndex !== Math.max(0, [...field].findIndex((one) => one.defaultSelected));
  return field.value !== field.defaultValue;
}

function morph(main, fresh) {
  const focused = document.activeElement;
  const meaning = meaningOf(focused);
  const { anchorNode, anchorOffset, focusNode, focusOffset } = getSelection();
  const selected = selectedRange(main)?.toString();
  const isInUse = (node) =>
    node.matches?.(":popover-open, output") || (node.matches?.(FIELD) && (node === focused || isEdited(node)));
  // Browsers do not keep the scroll with a row of a table that can scroll sideways. This is the innermost part at the top.
  const anchor = all("[id]", main).findLast((one) => topOf(one) <= 0 && one.getBoundingClientRect().bottom > 0);
  const anchorTop = anchor && topOf(anchor);
  Idiomorph.morph(main, fresh, {
    callbacks: {
      beforeNodeMorphed: (node) => !isInUse(node),
      beforeAttributeUpdated: (name) => name !== "open" && name !== "checked",
    },
  });
  if (anchor?.isConnected) scrollBy(0, topOf(anchor) - anchorTop);
  showTicks();
  // Enter must never press a button that has come to do something else.
  if (focused.matches("button") && meaningOf(focused) !== meaning) focused.blur();
  // A row that moves loses its selected text, and in some browsers its focus.
  else if (focused !== document.activeElement) focused.focus({ preventScroll: true });
  if (selected && selectedRange(main)?.toString() !== selected && anchorNode.isConnected && focusNode.isConnected) {
    const within = (node, offset) => [node, Math.min(offset, node.length ?? node.childNodes.length)];
    getSelection().setBaseAndExtent(...within(anchorNode, anchorOffset), ...within(focusNode, focusOffset));
  }
}

async function update(main) {
  const late = setTimeout(report, LATE_MS, "down");
  try {
    const reply = await fetch(location.href, { signal: AbortSignal.timeout(GIVE_UP_MS) });
    if (reply.redirected) return location.reload(); // the session has ended
    const fresh = new DOMParser().parseFromString(await reply.text(), "text/html");
    if (!reply.ok || !fresh.getElementById("main")) return report("down");
    if (wouldDisturb(main, fresh)) return report("held");
    if (!isPaused()) morph(main, fresh.querySelector("main"));
    report("live");
  } catch {
    report("down");
  } finally {
    clearTimeout(late);
  }
}

let wake = () => {};

async function keepUpToDate() {
  report("live");
  for (let main, took = 0; (main = document.querySelector("main[data-refresh]")); ) {
    const rest = Math.max(main.dataset.refresh * 1000, Math.min(took, LATE_MS) * REST);
    await new Promise((resume) => setTimeout((wake = resume), rest));
    const started = Date.now();
    if (document.hidden) report("held");
    else if (!isPaused()) await update(main);
    took = Date.now() - started;
  }
}

document.addEventListener("visibilitychange", () => wake());

document.addEventListener("click", ({ target }) => {
  if (!target.closest("[data-pause]")) return;
  root.dataset.updates = isPaused() ? "held" : "paused";
  wake();
});

// A change leads back to the same page, which then opens where it was, with the focus in the same row.
document.addEventListener("submit", (event) => {
  if (event.defaultPrevented || event.target.method !== "post") return;
  const row = (event.target.contains(event.submitter) && event.submitter.closest("tr")) || null;
  const dialog = idOf(event.target.closest("[popover]"));
  const buttons = row ? all("button", row) : [];
  const pressed = buttons.findIndex((one) => (dialog ? one.getAttribute("popovertarget") === dialog : one === event.submitter));
  sessionStorage.setItem(PLACE, JSON.stringify({ page: location.href, scrollY, row: idOf(row), pressed }));
});

function returnToPlace() {
  const place = JSON.parse(sessionStorage.getItem(PLACE));
  sessionStorage.removeItem(PLACE);
  if (place?.page !== location.href) return;
  scrollTo(0, place.scrollY);
  const row = place.row && document.getElementById(place.row);
  if (row) all("button", row)[place.pressed]?.focus();
}

returnToPlace();
keepUpToDate();
