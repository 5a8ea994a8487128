// Images on their way into a message: pasted, dropped or chosen. Each is held as a data URL.
const IMAGE_TYPES = ["image/png", "image/jpeg", "image/webp", "image/gif"];
const MAX_IMAGE_BYTES = 32 * 2 ** 20;

let attached = [];

const picture = (src) => Object.assign(document.createElement("img"), { src, alt: "An attached image" });

function setAttached(images) {
  attached = images;
  const buttons = images.map((image, index) => {
    const button = Object.assign(document.createElement("button"), { type: "button", title: "Remove this image" });
    button.onclick = () => {
      setAttached(attached.filter((_, other) => other !== index));
      save();
    };
    button.append(picture(image));
    return button;
  });
  byId("attached").replaceChildren(...buttons);
}

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    Object.assign(new FileReader(), { onload: (event) => resolve(event.target.result), onerror: reject }).readAsDataURL(file);
  });
}

async function attach(files) {
  if (byId("attach").hidden) return notify("This model takes no images.");
  notify();
  for (const file of files) {
    if (!IMAGE_TYPES.includes(file.type)) notify(`${file.name} is not a PNG, JPEG, WebP or GIF image.`);
    else if (file.size > MAX_IMAGE_BYTES) notify(`${file.name} is larger than the limit of 32 MiB.`);
    else await dataUrl(file).then((url) => setAttached([...attached, url]), () => notify(`${file.name} cannot be read.`));
  }
  save();
  byId("question").focus();
}

byId("attach").addEventListener("click", () => byId("files").click());
byId("files").addEventListener("change", async ({ target }) => {
  await attach([...target.files]);
  target.value = "";
});
byId("question").addEventListener("paste", (event) => {
  const { files, types } = event.clipboardData;
  // Spreadsheets and word processors put a picture of the copied text beside it.
  if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
  event.preventDefault();
  attach([...files]);
});
document.addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
document.addEventListener("drop", (event) => {
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  attach([...event.dataTransfer.files]);
});
