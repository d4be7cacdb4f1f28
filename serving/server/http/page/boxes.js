// A detector's answer: boxes with their labels, masks, keypoints, and the slider that filters them.

// Light enough for black text at every hue.
const colourOf = index => `oklch(0.8 0.15 ${(index * 137.5 + 50) % 360})`;
// The pixels between one place that is tried for a label and the next.
const LABEL_STEP = 10;
// In percent. A new answer starts where the last slider was left.
let lowestScore = 50;

// A detection's mask is white on black: its brightness becomes the opacity of one colour.
async function tinted(png, colour) {
  const mask = await createImageBitmap(pngBlob(png));
  const canvas = blankCanvas(...fitted(mask.width, mask.height));
  const pen = canvas.getContext("2d");
  pen.drawImage(mask, 0, 0, canvas.width, canvas.height);
  mask.close();
  const pixels = pen.getImageData(0, 0, canvas.width, canvas.height);
  for (let at = 0; at < pixels.data.length; at += 4) pixels.data[at + 3] = pixels.data[at] / 2;
  pen.putImageData(pixels, 0, 0);
  pen.globalCompositeOperation = "source-in";
  pen.fillStyle = colour;
  pen.fillRect(0, 0, canvas.width, canvas.height);
  return canvas;
}

// Gives each label, best score first, a free place that touches its box and lies inside the picture.
// Returns how many found none, and are hidden.
function placeLabels(items, frame) {
  const { width, height } = frame.getBoundingClientRect();
  if (!frame.isConnected) return 0;
  const sizes = items.map(({ tag }) => tag.getBoundingClientRect());
  const taken = [];
  const within = (value, most) => Math.max(0, Math.min(value, most));
  const isFree = a => taken.every(b => a.x >= b.x + b.w || b.x >= a.x + a.w || a.y >= b.y + b.h || b.y >= a.y + a.h);
  items.forEach(({ tag, shares: [left, top, right, bottom] }, index) => {
    const [w, h] = [Math.ceil(sizes[index].width), Math.ceil(sizes[index].height)];
    const at = (x, y) => ({ x: within(x, width - w), y: within(y, height - h), w, h });
    const places = [];
    const [first, last] = [top, bottom].map(share => Math.round(within(share * height, height)));
    // At the top edge, a label inside a low box would hide it.
    if (first < h && last - first < 2 * h) places.push(at(left * width, last));
    for (let y = first - h; y <= last; y += LABEL_STEP) {
      places.push(at(left * width, y), at(right * width - w, y));
    }
    const place = places.find(isFree);
    if (place) taken.push(place);
    const { x, y } = place ?? places[0] ?? { x: 0, y: 0 };
    styled(tag, { left: `${x}px`, top: `${y}px`, visibility: place ? "visible" : "hidden" });
  });
  return items.length - taken.length;
}

async function detectionItem(found, colour, [height, width]) {
  const asShares = box => box.map((value, index) => value / (index % 2 ? height : width));
  const shares = asShares(found.box);
  const [left, top, right, bottom] = shares.map(share => share * 100);
  const box = styled(element("div.box"), {
    "--colour": colour, left: `${left}%`, top: `${top}%`, width: `${right - left}%`, height: `${bottom - top}%`,
  });
  const tag = styled(element("div.tag", `${found.label} ${Math.round(found.score * 100)}%`), { "--colour": colour });
  const row = scoreRow(found.label, found.score, colour);
  row.onpointerenter = row.onpointerleave = event => {
    for (const part of [box, tag]) part.classList.toggle("marked", event.type === "pointerenter");
  };
  const mask = found.mask && { canvas: await tinted(found.mask.png, colour), shares: asShares(found.mask.box) };
  const points = (found.keypoints ?? []).map(({ x, y }) => asShares([x, y]));
  return { score: found.score, colour, shares, box, tag, row, mask, points };
}

function paint(canvas, backdrop, items) {
  const { width, height } = canvas;
  const pen = canvas.getContext("2d");
  pen.clearRect(0, 0, width, height);
  pen.drawImage(backdrop, 0, 0, width, height);
  for (const { mask, points, colour } of items.toReversed()) {
    if (mask) {
      const [left, top, right, bottom] = mask.shares;
      pen.drawImage(mask.canvas, left * width, top * height, (right - left) * width, (bottom - top) * height);
    }
    pen.fillStyle = colour;
    for (const [x, y] of points) {
      pen.beginPath();
      pen.arc(x * width, y * height, Math.max(width, height) / 130, 0, 2 * Math.PI);
      pen.fill();
      pen.stroke();
    }
  }
}

async function detectionView({ detections, size }, backdrop) {
  const labels = [...new Set(detections.map(found => found.label))];
  const items = await Promise.all(detections.toSorted((a, b) => b.score - a.score).map(found =>
    detectionItem(found, colourOf(Number.isInteger(found.index) ? found.index : labels.indexOf(found.label)), size)));
  const canvas = blankCanvas(backdrop.width, backdrop.height);
  const frame = stage(canvas, "The picture, with what was found in it");
  const layer = frame.appendChild(element("div.layer"));
  layer.ariaHidden = "true"; // the list says the same
  const slider = Object.assign(element("input"), {
    type: "range", min: 5, max: 100, step: 5, value: lowestScore, ariaLabel: "Lowest score",
  });
  const [lowest, count, list, note] = ["b", "output.note", "ol", "p.note"].map(name => element(name));
  let shown = [];

  function layOut() {
    const hidden = placeLabels(shown, frame);
    note.textContent = !items.length ? "Nothing was found."
      : !shown.length ? `Nothing has such a score. The best is ${percent(items[0].score)}.`
      : hidden ? `The picture has no room for ${hidden} of the labels. Point at a row to see its box.` : "";
  }

  function filter() {
    shown = items.filter(item => item.score >= slider.valueAsNumber / 100);
    lowest.textContent = slider.ariaValueText = `${slider.value}%`;
    count.textContent = `${shown.length} of ${items.length} shown`;
    list.replaceChildren(...shown.map(item => item.row));
    layer.replaceChildren(...shown.map(item => item.box).reverse(), ...shown.map(item => item.tag));
    paint(canvas, backdrop, shown);
    layOut();
  }

  slider.oninput = () => {
    lowestScore = slider.valueAsNumber;
    filter();
  };
  filter();
  new ResizeObserver(layOut).observe(frame);
  const heading = element("div.heading", element("span", "Lowest score ", lowest), count);
  return { frame, parts: [element("div.slider", heading, slider), list, note] };
}
