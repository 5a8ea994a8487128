// One question and its answer on the screen. Only the server's sanitised HTML is ever set as markup.
const RENDER_PAUSE_MS = 80;

function followingTheEnd(change) {
  const log = byId("log");
  const following = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
  change();
  if (following) log.scrollTop = log.scrollHeight;
}

class Turn {
  #rendered = "";
  #rendering = false;

  constructor({ question, images = [], reasoning = "", content = "", note = "" }) {
    Object.assign(this, { question, images, reasoning, content, note });
    this.node = byId("turn").content.firstElementChild.cloneNode(true);
    this.#part(".user").textContent = question;
    this.#part(".images").append(...images.map(picture));
    byId("log").append(this.node);
    this.#part("details").open = !content;
    this.show();
  }

  get isEmpty() {
    return !this.content && !this.reasoning;
  }

  get messages() {
    const parts = [...this.images.map((url) => ({ type: "image_url", image_url: { url } })), { type: "text", text: this.question }];
    return [{ role: "user", content: this.images.length ? parts : this.question }, { role: "assistant", content: this.content }];
  }

  toJSON() {
    return { question: this.question, ...(this.images.length && { images: this.images }), reasoning: this.reasoning, content: this.content, note: this.note };
  }

  add({ reasoning, content }) {
    if (content && !this.content) followingTheEnd(() => (this.#part("details").open = false));
    this.reasoning += reasoning ?? "";
    this.content += content ?? "";
    this.show();
  }

  show() {
    followingTheEnd(() => {
      this.#part("details").hidden = !this.reasoning;
      const reasoning = this.#part(".reasoning");
      if (reasoning.textContent !== this.reasoning) reasoning.textContent = this.reasoning;
      this.#part(".note").textContent = this.note;
      if (!this.#rendered) this.#showAsText();
    });
    this.render();
  }

  async render() {
    if (this.#rendering) return;
    this.#rendering = true;
    try {
      while (this.#rendered !== this.content && this.node.isConnected) {
        const [text, askedAt] = [this.content, performance.now()];
        const { html } = await (await call("page/markdown", { text }, AbortSignal.timeout(30_000))).json();
        followingTheEnd(() => showMarkdown(this.#part(".content"), html));
        this.#rendered = text;
        // However long the answer grows, rendering it takes at most a fifth of the server's time.
        await sleep(Math.max(RENDER_PAUSE_MS, 4 * (performance.now() - askedAt)));
      }
    } catch {
      this.#rendered = "";
      followingTheEnd(() => this.#showAsText());
    }
    this.#rendering = false;
  }

  #showAsText() {
    const node = this.#part(".content");
    node.classList.remove("markdown");
    if (node.textContent !== this.content || node.childElementCount) node.textContent = this.content;
  }

  #part(selector) {
    return this.node.querySelector(selector);
  }
}
