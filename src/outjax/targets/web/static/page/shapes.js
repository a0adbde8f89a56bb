// Saying in plain words what is wrong with the inputs' shapes.

export const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

/** Such as "3 rows". */
export function lengthAlong(count, axis, rank) {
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
  const length = (input, axis, count = tensors[input].shape[axis]) =>
    lengthAlong(count, axis, tensors[input].shape.length);
  const has = ([input, axis]) => `${ports[input].name} has ${length(input, axis)}`;
  const [left, right] = [rule.left, rule.right].map(axesIn);
  if (isAxis(rule.left) && isAxis(rule.right) && rule.relation === "==") {
    const [own, other] = left[0][0] === at ? [left[0], right[0]] : [right[0], left[0]];
    return `${has(own)}, but ${has(other)}. Give them the same number.`;
  }
  if (isAxis(rule.left) && !right.length) {
    const bound = { ">=": "at least ", "<=": "at most ", "==": "" }[rule.relation];
    return `${has(left[0])}, but needs ${bound}${sides[1]}.`;
  }
  const found = [...new Set([...left, ...right].map(has))].join(" and ");
  const [input, axis] = left[0] ?? right[0];
  const isLength = rule.text.startsWith("that axis");
  const demand = isLength ? `${ports[input].name} needs ${ports[input].shape[axis]}` : rule.text;
  if (isLength && right.every(([other]) => other !== input)) {
    return `${found}, so ${ports[input].name} needs ${sides[1]}.`;
  }
  return `${found}, but ${isLength ? `${demand}, in whole numbers` : `the function needs ${demand}`}.`;
}
