// Text from documents and models enters the page only as text nodes, never as markup.
function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

function citationView(citation) {
  // The offsets count code points, and a JavaScript string counts UTF-16 units.
  const characters = Array.from(citation.passage);
  const passage = element(
    "blockquote", "",
    characters.slice(0, citation.start).join(""),
    element("mark", "", citation.quote),
    characters.slice(citation.end).join(""),
  );
  const name = citation.source.split(/[\\/]/).pop();
  const place = citation.page ? `page ${citation.page}` : `line ${citation.line}`;
  const summary = element("summary", "", `${name}, ${place}`);
  summary.title = citation.source;
  return element("details", "", summary, passage);
}

function answerView(reply) {
  if (reply.abstained) {
    return [element("p", "refusal", "The documents do not answer this.")];
  }
  return [
    element("p", "answer", reply.answer),
    ...reply.unanswered.map((part) => element("p", "refusal", `The documents do not answer: ${part}`)),
    ...reply.citations.map(citationView),
  ];
}

async function call(route, options) {
  const response = await fetch(route, options);
  const body = await response.json();
  if (!response.ok) throw new Error(body.error.message);
  return body;
}

document.querySelector("form").addEventListener("submit", async (event) => {
  event.preventDefault();
  const input = document.getElementById("question");
  const question = input.value;
  const pending = element("p", "quiet", "Reading…");
  document.getElementById("answers").prepend(element("article", "", element("h2", "", question), pending));
  input.select();
  try {
    const request = { method: "POST", headers: { "Content-Type": "application/json" } };
    pending.replaceWith(...answerView(await call("v1/ask", { ...request, body: JSON.stringify({ question }) })));
  } catch (error) {
    pending.replaceWith(element("p", "error", error.message));
  }
});

const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const store = await call("health");
document.getElementById("store").textContent =
  `${counted(store.documents, "document")}, ${counted(store.chunks, "passage")}`;
