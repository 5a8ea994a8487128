"use strict";
// A small depth-buffered rasteriser with an orthographic camera, so that the page needs no WebGL.
const byId = (id) => document.getElementById(id);
const film = JSON.parse(byId("film").textContent);
const canvas = byId("view"), context = canvas.getContext("2d"), seek = byId("seek");
const { width, height } = canvas;
const image = context.createImageData(width, height);
const pixels = new Uint32Array(image.data.buffer), depths = new Float32Array(width * height);
const camera = { azimuth: -0.75, elevation: 0.6, zoom: 1 };
const BACKGROUND = 0xfff8f5f3;
let project, backdrop, playingSince = null;

function aim() {
  const sa = Math.sin(camera.azimuth), ca = Math.cos(camera.azimuth);
  const se = Math.sin(camera.elevation), ce = Math.cos(camera.elevation);
  const scale = (camera.zoom * height) / (2 * film.radius), [cx, cy, cz] = film.centre;
  project = ([px, py, pz]) => {
    const x = px - cx, y = py - cy, z = pz - cz, towards = ca * x + sa * y;
    return [
      width / 2 + scale * (ca * y - sa * x),
      height / 2 - scale * (ce * z - se * towards),
      scale * (ce * towards + se * z),
    ];
  };
  pixels.fill(BACKGROUND);
  depths.fill(-Infinity);
  for (const shape of film.shapes) if (shape.body < 0) drawShape(shape, [0, 0, 0, 1, 0, 0, 0]);
  backdrop = [pixels.slice(), depths.slice()];
}

function transform([px, py, pz, w, i, j, k], x, y, z) {
  const tx = 2 * (j * z - k * y), ty = 2 * (k * x - i * z), tz = 2 * (i * y - j * x);
  return [px + x + w * tx + j * tz - k * ty, py + y + w * ty + k * tx - i * tz, pz + z + w * tz + i * ty - j * tx];
}

function drawShape({ vertices, colour }, pose) {
  const corner = (at) => project(transform(pose, vertices[at], vertices[at + 1], vertices[at + 2]));
  for (let at = 0; at < vertices.length; at += 9) drawTriangle([corner(at), corner(at + 3), corner(at + 6)], colour);
}

function drawTriangle(corners, colour) {
  const [a, b, c] = corners.sort((p, q) => p[1] - q[1]);
  const u = b.map((value, axis) => value - a[axis]), v = c.map((value, axis) => value - a[axis]);
  const nx = u[1] * v[2] - u[2] * v[1], ny = u[2] * v[0] - u[0] * v[2], nz = u[0] * v[1] - u[1] * v[0];
  if (Math.abs(nz) < 1e-6) return;
  const lit = (Math.sign(nz) * (-0.35 * nx - 0.7 * ny + 0.62 * nz)) / Math.hypot(nx, ny, nz);
  const [red, green, blue] = colour.map((share) => Math.min(255, 255 * share * (0.58 + 0.45 * Math.max(0, lit))));
  const packed = 0xff000000 | (blue << 16) | (green << 8) | red;
  const edgeAt = (p, q, y) => p[0] + ((q[0] - p[0]) * (y - p[1])) / (q[1] - p[1]);
  for (let y = Math.max(0, Math.ceil(a[1])); y < Math.min(height, c[1]); y++) {
    const long = edgeAt(a, c, y), short = y < b[1] ? edgeAt(a, b, y) : edgeAt(b, c, y);
    const end = Math.min(width, Math.max(long, short));
    for (let x = Math.max(0, Math.ceil(Math.min(long, short))); x < end; x++) {
      const depth = a[2] - (nx * (x - a[0]) + ny * (y - a[1])) / nz, at = y * width + x;
      if (depth > depths[at]) {
        depths[at] = depth;
        pixels[at] = packed;
      }
    }
  }
}

function stroke(points, colour, dash = []) {
  context.beginPath();
  for (const point of points) context.lineTo(...project(point).slice(0, 2));
  context.strokeStyle = colour;
  context.setLineDash(dash);
  context.stroke();
}

function hidden(point) {
  const [x, y, depth] = project(point);
  return depths[Math.round(y) * width + Math.round(x)] > depth + 6;
}

function ring(point, radius) {
  context.beginPath();
  context.setLineDash([]);
  context.arc(...project(point).slice(0, 2), radius, 0, 2 * Math.PI);
}

function draw() {
  const frame = film.frames[seek.value];
  pixels.set(backdrop[0]);
  depths.set(backdrop[1]);
  for (const shape of film.shapes) if (shape.body >= 0) drawShape(shape, frame.poses[shape.body]);
  context.putImageData(image, 0, 0);
  context.lineWidth = 2;
  for (const corners of film.zones) {
    for (let from = 0; from < 8; from++) {
      for (const axis of [1, 2, 4]) if (!(from & axis)) stroke([corners[from], corners[from | axis]], "#c62f2f70", [8, 6]);
    }
  }
  film.paths.forEach((path, index) => {
    const colour = index ? "#1a7f45" : "#2563eb";
    for (let at = 1; at < path.length; at++) stroke([path[at - 1], path[at]], colour + (hidden(path[at]) ? "38" : "e0"));
  });
  context.fillStyle = "#ffd21f";
  for (const point of frame.contacts) {
    ring(point, 3.5);
    context.fill();
  }
  if (film.failure?.point && Number(seek.value) >= frameAt(film.failure.time)) {
    ring(film.failure.point, 46);
    context.strokeStyle = "#e02424";
    context.lineWidth = 4;
    context.stroke();
  }
  byId("clock").textContent = frame.time.toFixed(2) + " s";
}

function frameAt(time) {
  const index = film.frames.findIndex((frame) => frame.time >= time - 1e-6);
  return index < 0 ? film.frames.length - 1 : index;
}

function setPlaying(playing) {
  if (playing && seek.value === seek.max) seek.value = 0;
  playingSince = playing ? performance.now() - 1000 * film.frames[seek.value].time : null;
  byId("play").textContent = playing ? "Pause" : "Play";
  if (playing) requestAnimationFrame(tick);
}

function tick() {
  if (playingSince === null) return;
  seek.value = frameAt((performance.now() - playingSince) / 1000);
  draw();
  if (seek.value === seek.max) setPlaying(false);
  else requestAnimationFrame(tick);
}

function show(index) {
  setPlaying(false);
  seek.value = index;
  draw();
}

function look(change) {
  Object.assign(camera, change);
  aim();
  draw();
}

seek.max = film.frames.length - 1;
seek.oninput = () => show(seek.value);
byId("play").onclick = () => setPlaying(playingSince === null);
byId("top").onclick = () => look({ azimuth: -Math.PI / 2, elevation: Math.PI / 2 });
canvas.onpointerdown = (event) => canvas.setPointerCapture(event.pointerId);
canvas.onpointermove = (event) => {
  if (!event.buttons) return;
  const elevation = Math.min(Math.PI / 2, Math.max(0.02, camera.elevation + event.movementY / 200));
  look({ azimuth: camera.azimuth - event.movementX / 200, elevation });
};
canvas.onwheel = (event) => {
  event.preventDefault();
  look({ zoom: Math.min(20, Math.max(0.2, camera.zoom * Math.exp(-event.deltaY / 800))) });
};
aim();
// The page opens on the moment of failure.
if (byId("failure")) {
  byId("failure").onclick = () => show(frameAt(film.failure.time));
  show(frameAt(film.failure.time));
} else {
  show(0);
}
