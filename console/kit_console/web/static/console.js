// Keeps a page up to date. Every page and form also works without this file.
"use strict";

const root = document.documentElement;
if (localStorage.theme) root.dataset.theme = localStorage.theme;

const pageUrl = new URL(location.href);
if (pageUrl.searchParams.has("token")) {
  pageUrl.searchParams.delete("token");
  history.replaceState(null, "", pageUrl);
}

const sleep = (seconds) => new Promise((resolve) => setTimeout(resolve, seconds * 1000));

async function fetchDocument(url) {
  const response = await fetch(url, { headers: { "X-Refresh": "1" }, signal: AbortSignal.timeout(20000) });
  // The session has expired or access was revoked. A reload signs in again, or removes the forbidden content.
  if (response.status === 401 || response.status === 404) location.reload();
  if (!response.ok) throw new Error(response.statusText);
  return new DOMParser().parseFromString(await response.text(), "text/html");
}

// Updates `oldNode` in place to match `newNode`, preserving focus, selections, open <details> elements and form input.
function patchNode(oldNode, newNode) {
  if (oldNode.nodeType !== Node.ELEMENT_NODE) {
    if (oldNode.nodeValue !== newNode.nodeValue) oldNode.nodeValue = newNode.nodeValue;
    return;
  }
  if (oldNode.matches("[data-keep], textarea")) return;
  for (const name of new Set([...oldNode.getAttributeNames(), ...newNode.getAttributeNames()])) {
    const value = newNode.getAttribute(name);
    if (name === "open" || value === oldNode.getAttribute(name)) continue;
    if (value === null) oldNode.removeAttribute(name);
    else oldNode.setAttribute(name, value);
  }
  // The key includes a form's action, so a focused button is never reused for a different action.
  const getKey = (node) => `${node.nodeName} ${node.getAttribute?.("id")} ${node.getAttribute?.("action")}`;
  const unmatchedElements = [...oldNode.childNodes].filter((node) => node.nodeType === Node.ELEMENT_NODE);
  const nodePairs = [...newNode.childNodes].map((node) => {
    const index = unmatchedElements.findIndex((child) => getKey(child) === getKey(node));
    return [index < 0 ? null : unmatchedElements.splice(index, 1)[0], node];
  });
  for (const node of unmatchedElements) node.remove();
  let next = oldNode.firstChild;
  for (let [reusedNode, node] of nodePairs) {
    if (node.nodeType === Node.TEXT_NODE && next?.nodeType === Node.TEXT_NODE) reusedNode = next;
    while (reusedNode && next !== reusedNode && next?.nodeType === Node.TEXT_NODE) {
      next = next.nextSibling;
      (next ? next.previousSibling : oldNode.lastChild).remove();
    }
    if (reusedNode && reusedNode === next) next = next.nextSibling;
    else oldNode.insertBefore(reusedNode ?? node, next);
    if (reusedNode) patchNode(reusedNode, node);
  }
  while (next) {
    const sibling = next.nextSibling;
    next.remove();
    next = sibling;
  }
}

// Appends the transcript entries that were added since the last call.
async function followTranscript(list) {
  for (let hasMore = true; hasMore && "follow" in list.dataset; ) {
    const url = new URL(list.dataset.follow, location.href);
    url.searchParams.set("after", list.dataset.last);
    url.searchParams.set("step", list.dataset.step);
    const fetchedList = (await fetchDocument(url)).querySelector("ol");
    const isScrolledToEnd = scrollY > 0 && innerHeight + scrollY > root.scrollHeight - 120;
    const newEntries = [...fetchedList.children];
    list.append(...newEntries);
    if (isScrolledToEnd && newEntries.length) scrollTo(0, root.scrollHeight);
    Object.assign(list.dataset, { last: fetchedList.dataset.last, step: fetchedList.dataset.step });
    hasMore = "more" in fetchedList.dataset;
    if (!hasMore && !("live" in fetchedList.dataset)) delete list.dataset.follow;
  }
}

async function refreshPage(main) {
  const list = main.querySelector("[data-follow]");
  while (main.dataset.refresh || list?.dataset.follow) {
    await sleep(main.dataset.refresh ?? 1);
    if (document.hidden) continue;
    let hasFailed = false;
    try {
      const page = await fetchDocument(location.href);
      document.title = page.title;
      patchNode(main, page.querySelector("main"));
      if (list) await followTranscript(list);
    } catch {
      hasFailed = true;
    }
    document.getElementById("stale").hidden = !hasFailed;
  }
}

addEventListener("DOMContentLoaded", () => {
  const theme = document.getElementById("theme");
  theme.hidden = false;
  theme.addEventListener("click", () => {
    const isDark = root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
    root.dataset.theme = localStorage.theme = isDark ? "light" : "dark";
  });
  refreshPage(document.querySelector("main"));
});

addEventListener("keydown", (event) => {
  if (event.key === "Escape") {
    for (const menu of document.querySelectorAll(".confirm[open]")) menu.open = false;
  } else if (event.key === "/" && !event.ctrlKey && !event.metaKey && !event.target.matches("input, textarea")) {
    event.preventDefault();
    document.getElementById("go")?.focus();
  }
});
