// The forward pass of models/block.py, one position at a time, in float64.

function floats(text) {
  return text === null ? null : new Float32Array(Uint8Array.from(atob(text), (c) => c.charCodeAt(0)).buffer);
}

function erf(x) {
  if (Math.abs(x) > 5) return Math.sign(x);
  let term = x, sum = x;
  for (let n = 1; Math.abs(term) > 1e-17 * Math.abs(sum); n++) sum += term *= (2 * x * x) / (2 * n + 1);
  return (2 / Math.sqrt(Math.PI)) * Math.exp(-x * x) * sum;
}

const ACTIVATIONS = {
  relu: (x) => Math.max(x, 0),
  gelu: (x) => (x / 2) * (1 + erf(x / Math.SQRT2)),
  silu: (x) => x / (1 + Math.exp(-x)),
  tanh: Math.tanh,
  gelu_new: (x) => (x / 2) * (1 + Math.tanh(Math.sqrt(2 / Math.PI) * (x + 0.044715 * x ** 3))),
};
const activationOf = (name) => ACTIVATIONS[name] ?? ACTIVATIONS.gelu_new; // gelu_new has two aliases

function softmax(scores) {
  const top = scores.reduce((a, b) => Math.max(a, b)), weights = scores.map((score) => Math.exp(score - top));
  const total = weights.reduce((a, b) => a + b);
  return weights.map((weight) => weight / total);
}

function affine({ weight, bias }, x) {
  const y = Float64Array.from(bias), size = y.length;
  for (let i = 0; i < x.length; i++) if (x[i]) for (let j = 0; j < size; j++) y[j] += x[i] * weight[i * size + j];
  return y;
}

const add = (a, b) => a.map((value, i) => value + b[i]);

class Model {
  constructor(packed) {
    const part = (p) => (p && typeof p === "object" ? { weight: floats(p.weight), bias: floats(p.bias) } : p);
    this.config = packed.config;
    this.width = packed.width;
    this.tokens = floats(packed.tokens);
    this.positions = floats(packed.positions);
    this.embeddingNorm = part(packed.embeddingNorm);
    this.norm = part(packed.norm);
    this.head = part(packed.head);
    this.output = part(packed.output);
    this.blocks = packed.blocks.map((block) => Object.fromEntries(Object.entries(block).map(([k, v]) => [k, part(v)])));
  }

  row(table, n) {
    return Float64Array.from(table.subarray(n * this.width, (n + 1) * this.width));
  }

  normalise(norm, x) {
    if (!norm) return x;
    const kind = this.config.normalization_type, { weight, bias } = norm;
    const mean = kind.startsWith("LN") ? x.reduce((a, b) => a + b) / x.length : 0;
    const scale = Math.sqrt(x.reduce((sum, value) => sum + (value - mean) ** 2, 0) / x.length + this.config.eps);
    return x.map((value, i) => ((value - mean) / scale) * (weight ? weight[i] : 1) + (bias ? bias[i] : 0));
  }

  rotate(x, size, position) {
    if (this.config.positional_embedding_type !== "rotary") return x;
    const half = (this.config.rotary_dim ?? size) / 2, adjacent = this.config.rotary_adjacent_pairs;
    for (let start = 0; start < x.length; start += size) {
      for (let i = 0; i < half; i++) {
        const angle = position * this.config.rotary_base ** (-i / half), cos = Math.cos(angle), sin = Math.sin(angle);
        const a = start + (adjacent ? 2 * i : i), b = a + (adjacent ? 1 : half);
        [x[a], x[b]] = [x[a] * cos - x[b] * sin, x[a] * sin + x[b] * cos];
      }
    }
    return x;
  }

  // What is added to a head's score for a key that many positions back.
  bias(block, head, distance) {
    if (block.window && distance >= block.window) return -Infinity;
    return this.config.positional_embedding_type === "alibi" ? -distance * 2 ** ((-8 * (head + 1)) / block.heads) : 0;
  }

  finish(block, x, read) {
    const middle = add(x, affine(block.out, read));
    if (!this.config.post_norm) return add(middle, this.mlp(block, this.normalise(block.norm2, this.config.parallel_attn_mlp ? x : middle)));
    const normed = this.normalise(block.norm1, middle);
    return this.normalise(block.norm2, add(normed, this.mlp(block, normed)));
  }

  unembed(x) {
    const normed = this.normalise(this.norm, x);
    return affine(this.output, this.head ? affine(this.head, normed).map(activationOf(this.config.head_act_fn)) : normed);
  }

  mlp(block, inner) {
    const up = affine(block.up, inner), activation = activationOf(this.config.act_fn);
    return affine(block.down, block.gate ? affine(block.gate, inner).map((g, i) => activation(g) * up[i]) : up.map(activation));
  }

  // Runs one more position after the steps in `past`, which are not changed. `embedded` is the token embedding alone.
  step(embedded, past) {
    const now = { keys: [], values: [], attention: [] }, cache = [...past, now];
    let x = this.normalise(this.embeddingNorm, this.positions ? add(embedded, this.row(this.positions, past.length)) : embedded);
    this.blocks.forEach((block, b) => {
      const inner = this.config.post_norm ? x : this.normalise(block.norm1, x), size = block.query.bias.length / block.heads;
      const query = this.rotate(affine(block.query, inner), size, past.length);
      now.keys.push(this.rotate(affine(block.key, inner), size, past.length));
      now.values.push(affine(block.value, inner));
      const wide = block.value.bias.length / block.kvHeads, read = new Float64Array(block.heads * wide);
      now.attention.push([]);
      for (let head = 0; head < block.heads; head++) {
        const shared = Math.floor((head * block.kvHeads) / block.heads), own = query.subarray(head * size, (head + 1) * size);
        const score = (at) => own.reduce((sum, q, i) => sum + q * at.keys[b][shared * size + i], 0) / Math.sqrt(size);
        const weights = softmax(cache.map((at, p) => score(at) + this.bias(block, head, past.length - p)));
        cache.forEach((at, p) => {
          for (let i = 0; i < wide; i++) read[head * wide + i] += weights[p] * at.values[b][shared * wide + i];
        });
        now.attention[b].push(weights);
      }
      x = this.finish(block, x, read);
    });
    return Object.assign(now, { residual: x, logits: this.unembed(x) });
  }
}
