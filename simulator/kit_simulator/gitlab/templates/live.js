// Polls the page and replaces each changed `data-live` element, unless the user has typed into it.
const renderedHtml = new Map([...document.querySelectorAll("[data-live]")].map((element) => [element.id, element.innerHTML]));

async function refreshLiveElements() {
  const response = await fetch(location.href);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  for (const [id, html] of renderedHtml) {
    const element = document.getElementById(id);
    const updatedElement = page.getElementById(id);
    const hasInput = [...element.querySelectorAll("input:not([type=hidden])")].some((input) => input.value);
    if (updatedElement && updatedElement.innerHTML !== html && !hasInput) {
      renderedHtml.set(id, updatedElement.innerHTML);
      element.replaceWith(updatedElement);
    }
  }
}

if (renderedHtml.size) setInterval(() => document.hidden || refreshLiveElements().catch(() => {}), 2000);
