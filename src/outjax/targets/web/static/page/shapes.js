// Saying in plain words what is wrong with the inputs' shapes.

const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

/** Such as "3 rows". */
function lengthAlong(count, axis, rank) {
  if (rank > 2) return `${count} along axis ${axis}`;
  return counted(count, rank === 1 ? "value" : ["row", "column"][axis]);
}

export const describeShape = (shape) =>
  shape.length < 2 ? counted(shape[0] ?? 1, "value") : `${shape.join(" × ")} values`;

const isAxis = (size) => size[0] === "axis";

/** The [input, axis] pairs that a size is measured on. */
function axesIn(size) {
  if (typeof size === "number") return [];
  return isAxis(size) ? [size.slice(1)] : size.slice(1).flatMap(axesIn);
}

/** For the field of input `at`, from the cause of model.js's RangeError. */
export function explainSizes({ rule, sides }, ports, tensors, at) {
  function has([input, axis]) {
    const { shape } = tensors[input];
    return `${ports[input].name} has ${lengthAlong(shape[axis], axis, shape.length)}`;
  }
  const [left, right] = [rule.left, rule.right].map(axesIn);
  if (isAxis(rule.left) && isAxis(rule.right) && rule.relation === "==") {
    const [own, other] = left[0][0] === at ? [left[0], right[0]] : [right[0], left[0]];
    return `${has(own)}, but ${has(other)}. Give them the same number.`;
  }
  const found = [...new Set([...left, ...right].map(has))].join(" and ");
  if (!isAxis(rule.left)) return `${found}, which breaks the rule ${rule.text}.`;
  const bound = { ">=": "at least ", "<=": "at most ", "==": "" }[rule.relation];
  const [input, axis] = left[0];
  // An axis such as "2*n" gives n by a division, and must be a whole multiple.
  const isOwn = right.some((other) => String(other) === String(left[0]));
  const wanted = isOwn ? `${ports[input].shape[axis]}, such as ${sides[1]}` : bound + sides[1];
  return `${found}, but ${ports[input].name} needs ${wanted}.`;
}
