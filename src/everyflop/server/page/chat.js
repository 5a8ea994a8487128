// The conversation: sending, what to offer when that fails, and keeping it across reloads.
const storedChat = stored("localStorage", "everyflop.chat.v1");
const FIELDS = ["question", "temperature", "max-tokens"];
const CONTEXT_FULL = "The conversation has filled the model's context.";

let turns = [];
// This many of the oldest turns are shown, but no longer sent.
let dropped = 0;
let stopper = null;
let contextTokens = Infinity;
let hasWarnedOfStorage = false;

function save() {
  const fields = Object.fromEntries(FIELDS.map((id) => [id, byId(id).value]));
  if (storedChat.write({ turns, dropped, fields, attached })) return;
  // A browser keeps about 5 MB, which a few photographs pass.
  const words = turns.map((turn) => ({ ...turn.toJSON(), images: undefined }));
  const lost = storedChat.write({ turns: words, dropped, fields }) ? "the images, so a reload would lose them" : "the conversation, so a reload would lose it";
  if (!hasWarnedOfStorage) notify(`This browser cannot store ${lost}.`);
  hasWarnedOfStorage = true;
}

function restore() {
  const chat = storedChat.read();
  for (const id of FIELDS) byId(id).value = chat?.fields?.[id] ?? byId(id).defaultValue;
  if (JSON.stringify(turns) !== JSON.stringify(chat?.turns ?? [])) {
    byId("log").replaceChildren();
    turns = (chat?.turns ?? []).map((turn) => new Turn(turn));
    notify();
  }
  setDropped(chat?.dropped ?? 0);
  setAttached(chat?.attached ?? []);
}

function setDropped(count) {
  dropped = count;
  turns.forEach((turn, index) => turn.node.classList.toggle("dropped", index < count));
}

// `offers` maps a button's label to what it does.
function notify(text = "", offers = {}) {
  const notice = byId("notice");
  followingTheEnd(() => {
    notice.hidden = !text;
    notice.firstElementChild.textContent = text;
    notice.lastElementChild.replaceChildren(
      ...Object.entries(offers).map(([label, onclick]) => Object.assign(document.createElement("button"), { textContent: label, onclick })),
    );
  });
  if (text) notice.scrollIntoView({ block: "nearest" });
}

function removeLastTurn() {
  const turn = turns.pop();
  turn.node.remove();
  return turn;
}

function putBackInTheBox({ question, images }) {
  setAttached([...images, ...attached]);
  byId("question").value = [question, byId("question").value].filter(Boolean).join("\n");
}

function takeFromTheBox() {
  const message = { question: byId("question").value.trim(), images: attached };
  byId("question").value = "";
  setAttached([]);
  return message;
}

// Each overflow gives something up: first the room kept for the answer, then, if allowed, the older half of the turns.
async function openStream(turn, mayDrop) {
  const maxTokens = byId("max-tokens").valueAsNumber || undefined;
  for (let [first, room] = [dropped, maxTokens]; ; ) {
    const earlier = turns.slice(first, -1);
    const body = {
      messages: [...earlier.flatMap((one) => one.messages), turn.messages[0]],
      temperature: byId("temperature").valueAsNumber,
      max_tokens: room,
      stream: true,
      stream_options: { include_usage: true },
    };
    try {
      const response = await call("v1/chat/completions", body, stopper.signal);
      setDropped(first);
      return response;
    } catch (error) {
      if (error.code !== "context_length_exceeded") throw error;
      if (mayDrop && earlier.length) first += Math.ceil(earlier.length / 2);
      else if (room) room = undefined;
      else throw Object.assign(error, { isAlone: !earlier.length });
    }
  }
}

// Returns whether the context cut the answer short.
async function stream(turn, mayDrop) {
  const sentAt = performance.now();
  let firstAt, cutShort, filled;
  for await (const { choices: [choice], usage } of chunks(await openStream(turn, mayDrop))) {
    firstAt ??= performance.now();
    cutShort ||= choice?.finish_reason === "length";
    if (choice) turn.add(choice.delta);
    if (!usage) continue;
    const tokens = usage.completion_tokens;
    filled = cutShort && usage.total_tokens >= contextTokens;
    const rate = whole((1000 * tokens) / (performance.now() - sentAt));
    const facts = [`${tokens} tokens`, `first after ${milliseconds((firstAt - sentAt) / 1000)}`, `${rate} tokens/s`];
    turn.note = [...facts, ...(cutShort ? [filled ? "the context is full" : "reached Max tokens"] : [])].join(" · ");
  }
  return filled;
}

function offerRoom(text, takeQuestion, earlierTurns) {
  const drop = () => ask(takeQuestion, dropped + Math.ceil(earlierTurns / 2));
  notify(text, { ...(earlierTurns > 0 && { "Drop old turns": drop }), "Start anew": newChat });
}

function explain(error, turn) {
  const takeQuestion = turn.isEmpty ? takeFromTheBox : removeLastTurn;
  if (turn.isEmpty) putBackInTheBox(removeLastTurn());
  if (error.name === "AbortError") {
    turn.note = "Stopped.";
  } else if (error.isAlone) {
    notify("This message alone is longer than the model's context. Shorten it.");
  } else if (error.code === "context_length_exceeded") {
    offerRoom(CONTEXT_FULL, takeQuestion, turns.length - dropped);
  } else {
    const lost = turn.isEmpty ? "The server cannot be reached. Your message is still in the box." : "The connection was lost during the answer.";
    notify(error instanceof Refusal ? error.message : lost, { Retry: () => ask(takeQuestion) });
  }
}

// With `dropBefore`, the turns before that one are left out, and more if it still does not fit.
async function ask(takeQuestion, dropBefore) {
  if (stopper || !byId("ask").reportValidity()) return;
  byId("question").focus();
  const { question, images } = takeQuestion();
  if (!question && !images.length) return;
  notify();
  const [turn, droppedBefore] = [new Turn({ question, images }), dropped];
  turns.push(turn);
  dropped = dropBefore ?? dropped;
  byId("log").scrollTop = byId("log").scrollHeight;
  byId("send").textContent = "Stop";
  stopper = new AbortController();
  save();
  try {
    if (await stream(turn, dropBefore !== undefined)) offerRoom(CONTEXT_FULL, removeLastTurn, turns.length - 1 - dropped);
  } catch (error) {
    turn.note = "Broken off.";
    if (turns.includes(turn)) {
      if (turn.isEmpty) setDropped(droppedBefore);
      explain(error, turn);
    }
  }
  stopper = null;
  byId("send").textContent = "Send";
  turn.show();
  if (turns.length || byId("question").value || attached.length) save();
}

function newChat() {
  stopper?.abort();
  turns = [];
  dropped = 0;
  byId("log").replaceChildren();
  notify();
  save();
  byId("question").focus();
}

function stop() {
  stopper.abort();
  byId("question").focus();
}

byId("send").addEventListener("click", (event) => {
  event.preventDefault();
  if (stopper) stop();
  else ask(takeFromTheBox);
});
byId("ask").addEventListener("input", save);
byId("question").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  ask(takeFromTheBox);
});
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && stopper && !event.isComposing) stop();
});
byId("clear").addEventListener("click", newChat);
byId("forget").addEventListener("click", () => {
  byId("ask").reset();
  setAttached([]);
  byId("key").value = "";
  newChat();
  storedChat.write(null);
  storedKey.write(null);
});
addEventListener("pagehide", () => {
  if (!stopper || !turns.length) return;
  turns.at(-1).note = "Stopped.";
  save();
});
// Tabs share one conversation, so that none writes an older one over another's.
addEventListener("storage", (event) => {
  if (event.key === storedChat.name && !stopper) restore();
});

restore();
if (turns.at(-1)?.isEmpty) putBackInTheBox(removeLastTurn());
watchServer((now) => {
  contextTokens = now.context;
  byId("attach").hidden = !now.takes_images;
  for (const turn of turns) turn.render();
});
