// Building the page's elements. Strings become text nodes, never markup.

const $ = id => document.getElementById(id);
const percent = share => `${(share * 100).toFixed(1)}%`;
const rounded = value => String(Number(value.toPrecision(4)));

// `name` is a tag with its classes, such as "p.note".
function element(name, ...children) {
  const [tag, ...classes] = name.split(".");
  const made = document.createElement(tag);
  made.classList.add(...classes);
  made.append(...children.filter(Boolean));
  return made;
}

function styled(target, properties) {
  for (const [name, value] of Object.entries(properties)) target.style.setProperty(name, value);
  return target;
}

function scoreRow(label, share, colour) {
  const bar = styled(element("div.bar"), { "--share": percent(share) });
  const texts = [element("span.label", label), element("span.score", percent(share))];
  return styled(element("li", colour && element("i.swatch"), ...texts, bar), colour ? { "--colour": colour } : {});
}

function facts(pairs) {
  return element("dl", ...pairs.flatMap(([name, value]) => [element("dt", name), element("dd", value)]));
}

function downloadLink(text, blob, name) {
  return Object.assign(element("a", text), { href: URL.createObjectURL(blob), download: name });
}
