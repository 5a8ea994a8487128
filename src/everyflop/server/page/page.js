// Everything that the model or the server says goes through textContent or append, so it stays text.
const POLL_MS = 500;
const POINTS = 120;
const RATE_WINDOW = 4;
const byId = (id) => document.getElementById(id);
const headers = () => (byId("key").value ? { Authorization: `Bearer ${byId("key").value}` } : {});

const whole = (value) => Math.round(value).toLocaleString("en");
const percent = (value) => `${(100 * value).toFixed(1)}%`;
const milliseconds = (value) => `${value < 0.1 ? (1000 * value).toFixed(1) : whole(1000 * value)} ms`;
// Gives NaN when nothing happened between the two readings.
const ratio = (top, bottom) => (now, then) => (now[top] - then[top]) / (now[bottom] - then[bottom]);

const gauges = [
  ["rate", "Tokens/s", whole, ratio("generation_tokens", "seconds")],
  ["roofline", "Share of the roofline", percent, ratio("roofline_seconds", "seconds"), 1],
  ["first-token", "Time to first token", milliseconds, ratio("first_token_seconds", "first_tokens")],
  ["token-gap", "Time between tokens", milliseconds, ratio("token_gap_seconds", "token_gaps")],
  ["running", "Running", whole, (now) => now.running],
  ["waiting", "Waiting", whole, (now) => now.waiting],
  ["cache", "KV cache in use", percent, (now) => now.cache_usage, 1],
  ["hits", "Prefix cache hits", percent, ratio("prefix_hit_tokens", "prefix_query_tokens"), 1],
].map(([id, title, format, read, top]) => {
  const figure = byId("gauge").content.firstElementChild.cloneNode(true);
  figure.id = id;
  figure.querySelector("figcaption").textContent = title;
  byId("gauges").append(figure);
  return { figure, format, read, top, values: [] };
});

function draw(gauge, value) {
  gauge.values = [...gauge.values, value].slice(-POINTS);
  if (Number.isFinite(value)) gauge.figure.querySelector("output").textContent = gauge.format(value);
  const top = Math.max(gauge.top ?? 1e-9, ...gauge.values.filter(Number.isFinite));
  const steps = gauge.values.map((one, index) => {
    if (!Number.isFinite(one)) return "";
    const point = `${POINTS - gauge.values.length + index} ${30 - (30 * one) / top}`;
    return Number.isFinite(gauge.values[index - 1]) ? `L${point}` : `M${point}h0`;
  });
  gauge.figure.querySelector("path").setAttribute("d", steps.join(""));
}

function showStatus(text, failed) {
  byId("status").textContent = text;
  byId("status").classList.toggle("failed", failed);
}

let readings = [];
async function poll() {
  try {
    const response = await fetch("page/stats", { headers: headers(), signal: AbortSignal.timeout(10_000) });
    byId("key-form").hidden = response.status !== 401;
    if (response.status === 401) {
      showStatus(byId("key").value ? "That API key is wrong." : "This server needs an API key.", true);
      await new Promise((resolve) => byId("key-form").addEventListener("submit", resolve, { once: true }));
      return poll();
    }
    const now = await response.json();
    showStatus(now.unavailable ?? `${now.model} · ${now.device} · ${now.dtype}`, Boolean(now.unavailable));
    if (readings.length && now.generation_tokens < readings.at(-1).generation_tokens) readings = [];
    readings = [...readings, now].slice(-RATE_WINDOW);
    for (const gauge of gauges) draw(gauge, gauge.read(now, readings[0]));
  } catch {
    showStatus("The server does not answer.", true);
  }
  setTimeout(poll, POLL_MS);
}

async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (let block = await reader.read(); !block.done; block = await reader.read()) {
    const events = (unread + block.value).split("\n\n");
    unread = events.pop();
    for (const event of events) {
      if (event === "data: [DONE]") return;
      yield JSON.parse(event.slice("data: ".length));
    }
  }
  throw new Error("The connection ended early.");
}

function addBox(parent, className, text = "") {
  const box = Object.assign(document.createElement("div"), { className, textContent: text });
  parent.append(box);
  return box;
}

let conversation = [];
let stopper = null;

async function answer(question) {
  const log = byId("log");
  addBox(log, "user", question);
  const turn = addBox(log, "assistant");
  const [reasoning, content, note] = ["reasoning", "content", "note"].map((name) => addBox(turn, name));
  log.scrollTop = log.scrollHeight;
  const earlier = conversation;
  const asked = { role: "user", content: question };
  const body = JSON.stringify({
    messages: [...earlier, asked],
    temperature: byId("temperature").valueAsNumber,
    max_tokens: byId("max-tokens").valueAsNumber,
    stream: true,
    stream_options: { include_usage: true },
  });
  const sentAt = performance.now();
  let firstAt, cutShort;
  try {
    const json = { "Content-Type": "application/json" };
    const options = { method: "POST", headers: { ...headers(), ...json }, body, signal: stopper.signal };
    const response = await fetch("v1/chat/completions", options);
    if (!response.ok) throw new Error((await response.json()).error.message);
    for await (const chunk of chunks(response)) {
      if (chunk.error) throw new Error(chunk.error.message);
      firstAt ??= performance.now();
      const following = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
      const [choice] = chunk.choices;
      if (choice?.delta.reasoning) reasoning.append(choice.delta.reasoning);
      if (choice?.delta.content) content.append(choice.delta.content);
      cutShort ||= choice?.finish_reason === "length";
      if (chunk.usage) {
        const tokens = chunk.usage.completion_tokens;
        const rate = whole((1000 * tokens) / (performance.now() - sentAt));
        const facts = [`${tokens} tokens`, `first after ${milliseconds((firstAt - sentAt) / 1000)}`, `${rate} tokens/s`];
        note.textContent = [...facts, ...(cutShort ? ["reached the token limit"] : [])].join(" · ");
      }
      if (following) log.scrollTop = log.scrollHeight;
    }
  } catch (error) {
    const stopped = error.name === "AbortError";
    note.textContent = stopped ? "Stopped." : error.message;
    note.classList.toggle("failed", !stopped);
  }
  if (content.textContent) earlier.push(asked, { role: "assistant", content: content.textContent });
}

byId("ask").addEventListener("submit", async (event) => {
  event.preventDefault();
  if (stopper) return stopper.abort();
  const question = byId("question").value.trim();
  if (!question) return;
  byId("question").value = "";
  byId("send").textContent = "Stop";
  stopper = new AbortController();
  await answer(question);
  stopper = null;
  byId("send").textContent = "Send";
});
byId("question").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!stopper) byId("ask").requestSubmit();
});
byId("clear").addEventListener("click", () => {
  stopper?.abort();
  conversation = [];
  byId("log").replaceChildren();
});
byId("key-form").addEventListener("submit", (event) => event.preventDefault());
poll();
