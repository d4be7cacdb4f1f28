// Showing an answer. Its shape decides how, because a postprocess hook may return anything.

const MOST_JSON_CHARACTERS = 20_000;
const DEFAULT_TOP_K = 5;
const PNG_COLOUR_TYPE_AT = 25;
const PNG_PALETTE = 3;

const isText = value => typeof value === "string";
const isList = (value, isItem) => Array.isArray(value) && value.every(isItem);
const isNumbers = (value, length) => isList(value, Number.isFinite) && value.length === length;
const isSize = value => isNumbers(value, 2) && value.every(side => side > 0);
const hasShare = key => item => isText(item?.label) && Number.isFinite(item[key]) && item[key] >= 0 && item[key] <= 1;

// `show` gives the parts beside the picture and, if it draws on the picture, a `frame` in its place.
const VIEWS = [
  {
    keys: ["predictions"],
    fits: answer => isList(answer.predictions, hasShare("score")) && answer.predictions.length > 0,
    show: predictionsView,
  },
  {
    keys: ["detections", "size"],
    drawsOnPicture: true,
    fits: answer => isSize(answer.size) &&
      isList(answer.detections, found => hasShare("score")(found) && isNumbers(found.box, 4)),
    show: detectionView,
  },
  {
    keys: ["classes", "mask", "size"],
    drawsOnPicture: true,
    fits: answer => isSize(answer.size) && isText(answer.mask) && isList(answer.classes, hasShare("share")),
    show: segmentationView,
  },
  {
    keys: ["embedding"],
    fits: answer => isList(answer.embedding, Number.isFinite) && answer.embedding.length > 0,
    show: embeddingView,
  },
  {
    keys: ["png", "size", "native_size", "range", "clipped", "box"],
    fits: answer => isText(answer.png),
    show: pictureView,
  },
];

function predictionsView({ predictions }) {
  // Only independent scores can all be this high.
  const isCut = predictions.length === DEFAULT_TOP_K && predictions.every(item => item.score >= 0.5);
  const note = isCut && element("p.note", "More classes may score as high. Add ?top_k=20 to the call to get them.");
  return { parts: [element("ol", ...predictions.map(item => scoreRow(item.label, item.score))), note] };
}

async function segmentationView({ classes, mask }, backdrop) {
  if (atob(mask.slice(0, 36)).charCodeAt(PNG_COLOUR_TYPE_AT) !== PNG_PALETTE) {
    const rows = classes.map(item => scoreRow(item.label, item.share));
    return { parts: [element("p.note", "The mask has too many classes to be coloured."), element("ol", ...rows)] };
  }
  const canvas = blankCanvas(backdrop.width, backdrop.height);
  const pen = canvas.getContext("2d");
  pen.drawImage(backdrop, 0, 0);
  pen.globalAlpha = 0.55;
  pen.drawImage(await createImageBitmap(pngBlob(mask)), 0, 0, canvas.width, canvas.height);
  const rows = classes.map(item => scoreRow(item.label, item.share, /^#\w{6}$/.test(item.color) && item.color));
  const frame = stage(canvas, "The picture, coloured by class");
  return { frame, parts: [element("p.note", "Share of the picture"), element("ol", ...rows)] };
}

// The first embedding on the page, which the later ones are compared with.
let reference = null;

function embeddingView({ embedding }, _, name) {
  const dot = (a, b) => a.reduce((sum, value, index) => sum + value * b[index], 0);
  const norm = Math.sqrt(dot(embedding, embedding));
  const pairs = [["Dimensions", String(embedding.length)], ["Length (L2 norm)", rounded(norm)]];
  if (reference?.embedding.length === embedding.length && norm && reference.norm) {
    const similarity = dot(embedding, reference.embedding) / norm / reference.norm;
    pairs.push([`Cosine similarity to ${reference.name}`, similarity.toFixed(3)]);
  }
  reference ??= { embedding, norm, name };
  const chart = Object.assign(blankCanvas(1024, 160), { className: "vector", role: "img", ariaLabel: "The values" });
  const pen = chart.getContext("2d");
  const peak = embedding.reduce((most, value) => Math.max(most, Math.abs(value)), 0) || 1;
  const step = chart.width / embedding.length;
  pen.fillStyle = "#e8622a";
  embedding.forEach((value, index) => pen.fillRect(index * step, 80, Math.max(1, step * 0.8), -72 * value / peak));
  return { parts: [chart, facts(pairs)] };
}

async function pictureView({ png, range, native_size: native, clipped }) {
  const blob = pngBlob(png);
  const bitmap = await createImageBitmap(blob);
  const canvas = blankCanvas(...fitted(bitmap.width, bitmap.height));
  canvas.getContext("2d").drawImage(bitmap, 0, 0, canvas.width, canvas.height);
  const scale = isNumbers(range, 2) && element("div.scale", rounded(range[0]), element("i"), rounded(range[1]));
  const caption = element("figcaption",
    `${bitmap.width} × ${bitmap.height} pixels`,
    isSize(native) && `, from the model's ${native[1]} × ${native[0]}`,
    clipped > 0.001 && `; ${percent(clipped)} of the values were clipped`,
    ". ", downloadLink("Download", blob, "answer.png"));
  bitmap.close();
  return { parts: [element("figure", stage(canvas, "The model's answer"), scale, caption)] };
}

function jsonText(value) {
  const indented = JSON.stringify(value, null, 2);
  const text = indented.length > 2000 ? JSON.stringify(value) : indented;
  const block = element("pre", text.length > MOST_JSON_CHARACTERS ? `${text.slice(0, MOST_JSON_CHARACTERS)}…` : text);
  return Object.assign(block, { tabIndex: 0 });
}

// A preprocess hook may crop the picture, and the coordinates are then the crop's.
const agrees = ({ fullSize }, [height, width]) => fullSize[0] === height && fullSize[1] === width;

async function jsonView(blob, picture, name) {
  const answer = JSON.parse(await blob.text());
  const download = element("p.note", downloadLink("Download the JSON", blob, "answer.json"));
  const view = VIEWS.find(({ fits }) => answer !== null && fits(answer));
  const detached = view?.drawsOnPicture && !(picture && agrees(picture, answer.size));
  const backdrop = detached ? blankCanvas(...fitted(answer.size[1], answer.size[0])) : picture;
  // A hook's answer may only resemble a task's.
  const shown = view && await Promise.resolve().then(() => view.show(answer, backdrop, name)).catch(() => null);
  if (!shown) return { parts: [jsonText(answer), download] };
  const others = Object.entries(answer).filter(([key]) => !view.keys.includes(key));
  const parts = [
    others.length > 0 && jsonText(Object.fromEntries(others)),
    ...shown.parts,
    detached && picture && element("p.note", "The server changed the picture's size, so the answer is drawn alone."),
    element("details", element("summary", "JSON"), element("div.details", jsonText(answer), download)),
  ];
  return { frame: shown.frame, parts };
}

async function answerView(blob, file) {
  const picture = await upright(file);
  const { frame = picture && stage(picture, "The picture"), parts } = await jsonView(blob, picture, file.name);
  const note = !picture && element("p.note", "This browser cannot show the picture's format, but the server read it.");
  return element("div.answer", frame && element("figure", frame), element("div.details", note, ...parts));
}
