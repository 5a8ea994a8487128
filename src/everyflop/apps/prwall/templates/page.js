"use strict";

function setUpTheme(button) {
  const style = document.documentElement.style;
  // Storage throws where the browser blocks it; the switch then lasts for this visit.
  try { style.colorScheme = localStorage.getItem("prwall-theme") ?? ""; } catch {}
  button.hidden = false;
  button.addEventListener("click", () => {
    const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
    style.colorScheme = (style.colorScheme || system) === "dark" ? "light" : "dark";
    try { localStorage.setItem("prwall-theme", style.colorScheme); } catch {}
  });
}

function setUpFilters(form) {
  const fields = ["q", "status", "project", "year"].map(name => form.elements[name]);
  const fold = text => text.normalize("NFKD").replace(/\p{M}/gu, "").toLowerCase();
  const rows = [...document.querySelectorAll("main li")].map(element => {
    const group = element.closest("[data-project]"), section = element.closest("[data-status]");
    const text = fold(`${element.textContent} ${element.dataset.terms} ${group.dataset.project}`);
    return { element, group, section, text, year: element.querySelector("time").textContent.slice(0, 4) };
  });
  const containers = document.querySelectorAll("[data-status], [data-project]");
  const folds = [...document.querySelectorAll("details")].map(element => [element, element.open]);

  function apply() {
    const [query, status, project, year] = fields.map(field => field.value.trim());
    const words = fold(query).split(/\s+/);
    const counts = new Map();
    let shown = 0;
    for (const row of rows) {
      const matches = (!status || row.section.dataset.status === status)
        && (!project || row.group.dataset.project === project)
        && (!year || row.year === year)
        && words.every(word => row.text.includes(word));
      if (row.element.hidden === matches) row.element.hidden = !matches;
      if (!matches) continue;
      shown += 1;
      for (const container of [row.group, row.section]) counts.set(container, (counts.get(container) ?? 0) + 1);
    }
    for (const container of containers) {
      container.hidden = !counts.has(container);
      container.querySelector(".count").textContent = (counts.get(container) ?? 0).toLocaleString("en");
    }
    const filtered = Boolean(query || status || project || year);
    for (const [element, openAtFirst] of folds) element.open = filtered || openAtFirst;
    document.body.classList.toggle("filtered", filtered);
    form.elements.clear.hidden = !filtered;
    form.querySelector("output").value = !filtered ? ""
      : shown ? `${shown.toLocaleString("en")} of ${rows.length.toLocaleString("en")} match.` : "Nothing matches.";
  }

  function readAddress() {
    const saved = new URLSearchParams(location.hash.slice(1));
    for (const field of fields) {
      field.value = saved.get(field.name) ?? "";
      if (field.selectedIndex === -1) field.value = "";
    }
    apply();
  }

  function writeAddress() {
    apply();
    const chosen = String(new URLSearchParams(fields.filter(f => f.value).map(f => [f.name, f.value])));
    history.replaceState(null, "", chosen ? `#${chosen}` : location.pathname + location.search);
  }

  form.addEventListener("input", writeAddress);
  form.addEventListener("submit", event => event.preventDefault());
  form.elements.clear.addEventListener("click", () => { form.reset(); writeAddress(); });
  addEventListener("hashchange", readAddress);
  form.hidden = false;
  readAddress();
}

setUpTheme(document.getElementById("theme"));
if (document.forms.filters) setUpFilters(document.forms.filters);
