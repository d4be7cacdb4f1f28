// Decoding pictures, and turning them upright as the server does.
//
// Browsers differ over the orientation tags of WebP and PNG, and ignore XMP's. So the tag is read here, and the
// browser gets the file without it.

const LONGEST_SIDE = 1200;
// For each EXIF orientation from 2 up, the matrix that turns the stored pixels upright about their centre.
const TURNS = {
  2: [-1, 0, 0, 1], 3: [-1, 0, 0, -1], 4: [1, 0, 0, -1], 5: [0, 1, 1, 0], 6: [0, 1, -1, 0], 7: [0, -1, -1, 0],
  8: [0, -1, 1, 0],
};
const ORIENTATION_TAG = 0x0112;

const letters = (bytes, start, end) => new TextDecoder("latin1").decode(bytes.subarray(start, end));
const pngBlob = base64 => new Blob([Uint8Array.from(atob(base64), letter => letter.charCodeAt(0))], { type: "image/png" });
const isWebP = bytes => letters(bytes, 8, 12) === "WEBP";

// The chunks of a WebP, PNG or JPEG file that may hold EXIF or XMP.
function* metadataChunks(bytes) {
  const view = new DataView(bytes.buffer);
  const chunk = (start, end, head) => ({ start, end, data: bytes.subarray(start + head, end) });
  if (isWebP(bytes)) {
    for (let at = 12, end; at + 8 <= bytes.length; at = end) {
      end = at + 8 + 2 * Math.ceil(view.getUint32(at + 4, true) / 2);
      if (["EXIF", "XMP "].includes(letters(bytes, at, at + 4))) yield chunk(at, end, 8);
    }
  } else if (letters(bytes, 1, 4) === "PNG") {
    for (let at = 8, end; at + 8 <= bytes.length; at = end) {
      end = at + 12 + view.getUint32(at);
      if (["eXIf", "iTXt"].includes(letters(bytes, at + 4, at + 8))) yield chunk(at, end, 8);
    }
  } else if (bytes[0] === 0xff && bytes[1] === 0xd8) {
    for (let at = 2, end; at + 4 <= bytes.length && bytes[at] === 0xff && bytes[at + 1] !== 0xda; at = end) {
      end = at + 2 + view.getUint16(at + 2);
      if (bytes[at + 1] === 0xe1) yield chunk(at, end, 4);
    }
  }
}

function exifOrientation({ data }) {
  const tiff = letters(data, 0, 4) === "Exif" ? data.subarray(6) : data;
  const order = letters(tiff, 0, 2);
  if (order !== "II" && order !== "MM") return undefined;
  const view = new DataView(tiff.buffer, tiff.byteOffset, tiff.length);
  const little = order === "II";
  try {
    const table = view.getUint32(4, little);
    for (let index = 0; index < view.getUint16(table, little); index++) {
      const entry = table + 2 + 12 * index;
      if (view.getUint16(entry, little) !== ORIENTATION_TAG) continue;
      const isLong = view.getUint16(entry + 2, little) === 4;
      return isLong ? view.getUint32(entry + 8, little) : view.getUint16(entry + 8, little);
    }
  } catch {
    return undefined; // damaged EXIF says nothing about the pixels
  }
}

const xmpOrientation = ({ data }) => letters(data).match(/tiff:Orientation(?:="|>)(\d)/)?.[1];

function withoutChunks(bytes, chunks) {
  const starts = [0, ...chunks.map(chunk => chunk.end)];
  const parts = starts.map((start, index) => bytes.subarray(start, chunks[index]?.start));
  if (isWebP(bytes)) new DataView(bytes.buffer).setUint32(4, new Blob(parts).size - 8, true);
  return new Blob(parts);
}

// A canvas no larger than the page needs, with the picture's height and width as `fullSize`.
// Null if the browser cannot decode the file.
async function upright(file) {
  const bytes = new Uint8Array(await file.arrayBuffer());
  const chunks = [...metadataChunks(bytes)];
  const orientation = [...chunks.map(exifOrientation), ...chunks.map(xmpOrientation)].find(tag => tag !== undefined);
  const stored = await createImageBitmap(withoutChunks(bytes, chunks)).catch(() => null);
  if (!stored) return null;
  const turn = TURNS[orientation] ?? [1, 0, 0, 1];
  const [width, height] = fitted(stored.width, stored.height);
  const canvas = turn[0] ? blankCanvas(width, height) : blankCanvas(height, width);
  const pen = canvas.getContext("2d");
  pen.save();
  pen.fillStyle = "white"; // the server lays a transparent picture over white too
  pen.fillRect(0, 0, canvas.width, canvas.height);
  pen.setTransform(...turn, canvas.width / 2, canvas.height / 2);
  pen.imageSmoothingQuality = "high";
  pen.drawImage(stored, -width / 2, -height / 2, width, height);
  pen.restore();
  canvas.fullSize = turn[0] ? [stored.height, stored.width] : [stored.width, stored.height];
  stored.close();
  return canvas;
}

function fitted(width, height) {
  const scale = Math.min(1, LONGEST_SIDE / Math.max(width, height));
  return [width, height].map(side => Math.max(1, Math.round(side * scale)));
}

function blankCanvas(width, height) {
  return Object.assign(element("canvas"), { width, height });
}

// Holds a canvas, and any layers over it, at the canvas's proportions.
function stage(canvas, description) {
  Object.assign(canvas, { role: "img", ariaLabel: description });
  return styled(element("div.stage", canvas), { "--ratio": canvas.width / canvas.height });
}
