/* A whole Llama engine that shows where lockstep_dump.h goes. It trusts its input:
 * a folder of f32 weights in one file.
 *
 *   cc -O2 -I harness/capture examples/tiny_engine.c -lm -o tiny_engine
 *   lockstep make-model -o model
 *   lockstep verify model --run ./tiny_engine */
#include <math.h>
#include <stdlib.h>

#include "lockstep_dump.h"

static lockstep_dump dump;
static char* weights;
static size_t layers, hidden, ffn, heads, kv_heads, head_dim, vocab;
static float eps, theta;
static size_t cached, rows; /* tokens before this forward call, and in it */

static void* need(void* found, const char* what) {
  if (found) return found;
  fprintf(stderr, "tiny_engine: cannot get %s\n", what);
  exit(1);
}

static float* floats(size_t count) { return need(calloc(count, sizeof(float)), "memory"); }

static char* read_file(const char* variable, const char* name) {
  char path[4096];
  snprintf(path, sizeof path, "%s%s", (char*)need(getenv(variable), variable), name);
  FILE* file = need(fopen(path, "rb"), path);
  fseek(file, 0, SEEK_END);
  const size_t size = (size_t)ftell(file);
  char* bytes = need(calloc(size + 1, 1), "memory");
  rewind(file);
  need(fread(bytes, 1, size, file) == size ? bytes : NULL, path);
  fclose(file);
  return bytes;
}

static double number_after(const char* json, const char* key) {
  return strtod(strpbrk(need(strstr(json, key), key), "0123456789"), NULL);
}

static const float* tensor(int layer, const char* name) {
  char key[128];
  uint64_t header_bytes;
  if (layer < 0) {
    snprintf(key, sizeof key, "\"%s.weight\"", name);
  } else {
    snprintf(key, sizeof key, "\"model.layers.%d.%s.weight\"", layer, name);
  }
  memcpy(&header_bytes, weights, 8);
  const double offset = number_after(need(strstr(weights + 8, key), key), "data_offsets");
  return (const float*)(weights + 8 + header_bytes + (size_t)offset);
}

static float dot(const float* a, const float* b, size_t size) {
  float sum = 0;
  for (size_t i = 0; i < size; ++i) sum += a[i] * b[i];
  return sum;
}

static void keep(int layer, const char* site, const float* values, size_t size) {
  if (lockstep_dump_f32(&dump, layer, site, values, rows, size) != 0) exit(1);
}

static void norm(const float* x, const float* gain, float* out) {
  for (size_t row = 0; row < rows; ++row, x += hidden, out += hidden) {
    const float scale = 1 / sqrtf(dot(x, x, hidden) / (float)hidden + eps);
    for (size_t i = 0; i < hidden; ++i) out[i] = gain[i] * x[i] * scale;
  }
}

static void project(const float* x, size_t inputs, const float* matrix, float* out,
                    size_t outputs) {
  for (size_t row = 0; row < rows; ++row, x += inputs, out += outputs) {
    for (size_t i = 0; i < outputs; ++i) out[i] = dot(x, matrix + i * inputs, inputs);
  }
}

static void rotate(float* x, size_t count, size_t position) {
  for (float* head = x; head < x + count * head_dim; head += head_dim) {
    for (size_t pair = 0; pair < head_dim / 2; ++pair) {
      const float angle = (float)position * powf(theta, -2.0F * (float)pair / (float)head_dim);
      float* a = head + pair;
      float* b = head + pair + head_dim / 2;
      const float turned = *a * cosf(angle) - *b * sinf(angle);
      *b = *a * sinf(angle) + *b * cosf(angle);
      *a = turned;
    }
  }
}

static void attend(const float* q, const float* keys, const float* values, size_t length,
                   float* out) {
  float* scores = floats(length);
  for (size_t head = 0; head < heads; ++head) {
    const size_t kv_head = head / (heads / kv_heads);
    float highest = -INFINITY;
    float total = 0;
    for (size_t j = 0; j < length; ++j) {
      const float* key = keys + (j * kv_heads + kv_head) * head_dim;
      scores[j] = dot(q + head * head_dim, key, head_dim) / sqrtf((float)head_dim);
      highest = fmaxf(highest, scores[j]);
    }
    for (size_t j = 0; j < length; ++j) total += scores[j] = expf(scores[j] - highest);
    for (size_t i = 0; i < head_dim; ++i) {
      float sum = 0;
      for (size_t j = 0; j < length; ++j)
        sum += scores[j] * values[(j * kv_heads + kv_head) * head_dim + i];
      out[head * head_dim + i] = sum / total;
    }
  }
  free(scores);
}

/* `keys` and `values` are this layer's cache. */
static void run_layer(int layer, float* x, float* keys, float* values) {
  const size_t q_width = heads * head_dim;
  const size_t kv_width = kv_heads * head_dim;
  float* normed = floats(rows * (2 * hidden + 2 * q_width + 2 * ffn));
  float* branch = normed + rows * hidden;
  float* q = branch + rows * hidden;
  float* context = q + rows * q_width;
  float* gate = context + rows * q_width;
  float* up = gate + rows * ffn;
  float* k = keys + cached * kv_width;
  float* v = values + cached * kv_width;

  norm(x, tensor(layer, "input_layernorm"), normed);
  keep(layer, "attn_norm", normed, hidden);
  project(normed, hidden, tensor(layer, "self_attn.q_proj"), q, q_width);
  project(normed, hidden, tensor(layer, "self_attn.k_proj"), k, kv_width);
  project(normed, hidden, tensor(layer, "self_attn.v_proj"), v, kv_width);
  keep(layer, "q_proj", q, q_width);
  keep(layer, "k_proj", k, kv_width);
  keep(layer, "v_proj", v, kv_width);
  for (size_t row = 0; row < rows; ++row) {
    rotate(q + row * q_width, heads, cached + row);
    rotate(k + row * kv_width, kv_heads, cached + row);
  }
  keep(layer, "q_rope", q, q_width);
  keep(layer, "k_rope", k, kv_width);
  for (size_t row = 0; row < rows; ++row)
    attend(q + row * q_width, keys, values, cached + row + 1, context + row * q_width);
  keep(layer, "attn_context", context, q_width);
  project(context, q_width, tensor(layer, "self_attn.o_proj"), branch, hidden);
  keep(layer, "o_proj", branch, hidden);
  for (size_t i = 0; i < rows * hidden; ++i) x[i] += branch[i];
  keep(layer, "attn_residual", x, hidden);

  norm(x, tensor(layer, "post_attention_layernorm"), normed);
  keep(layer, "ffn_norm", normed, hidden);
  project(normed, hidden, tensor(layer, "mlp.gate_proj"), gate, ffn);
  project(normed, hidden, tensor(layer, "mlp.up_proj"), up, ffn);
  keep(layer, "ffn_gate", gate, ffn);
  keep(layer, "ffn_up", up, ffn);
  for (size_t i = 0; i < rows * ffn; ++i) gate[i] = gate[i] / (1 + expf(-gate[i])) * up[i];
  keep(layer, "ffn_act", gate, ffn);
  project(gate, ffn, tensor(layer, "mlp.down_proj"), branch, hidden);
  keep(layer, "ffn_down", branch, hidden);
  for (size_t i = 0; i < rows * hidden; ++i) x[i] += branch[i];
  keep(layer, "layer_out", x, hidden);
  free(normed);
}

int main(void) {
  const char* config = read_file("LOCKSTEP_MODEL", "/config.json");
  layers = (size_t)number_after(config, "num_hidden_layers");
  hidden = (size_t)number_after(config, "hidden_size");
  ffn = (size_t)number_after(config, "intermediate_size");
  heads = (size_t)number_after(config, "num_attention_heads");
  kv_heads = (size_t)number_after(config, "num_key_value_heads");
  head_dim = (size_t)number_after(config, "head_dim");
  vocab = (size_t)number_after(config, "vocab_size");
  eps = (float)number_after(config, "rms_norm_eps");
  theta = (float)number_after(config, "rope_theta");
  weights = read_file("LOCKSTEP_MODEL", "/model.safetensors");

  char* text = read_file("LOCKSTEP_TOKENS_FILE", "");
  int32_t* ids = need(calloc(strlen(text), sizeof *ids), "memory"); /* an id takes a byte or more */
  size_t position = 0;
  for (char* id = strtok(text, ",\n"); id; id = strtok(NULL, ",\n")) ids[position++] = atoi(id);
  const size_t count = position;
  const size_t cache_floats = count * kv_heads * head_dim;
  float* cache = floats(2 * layers * cache_floats);
  float* x = floats(count * (2 * hidden + vocab));
  float* normed = x + count * hidden;
  float* logits = normed + count * hidden;
  if (lockstep_dump_open(&dump, getenv("LOCKSTEP_DUMP")) != 0) return 1;

  char* steps = getenv("LOCKSTEP_STEPS"); /* without it, token by token */
  for (; cached < count; cached += rows) {
    rows = steps && *steps ? strtoul(steps + (*steps == ','), &steps, 10) : 1;
    if (rows > count - cached) rows = count - cached;
    if (lockstep_dump_step(&dump, ids + cached, rows) != 0) return 1;
    for (position = cached; position < cached + rows; ++position) {
      const int32_t token = ids[position];
      const float* entry = tensor(-1, "model.embed_tokens") + (size_t)token * hidden;
      memcpy(x + (position - cached) * hidden, entry, hidden * sizeof(float));
    }
    keep(-1, "embed", x, hidden);
    for (size_t layer = 0; layer < layers; ++layer) {
      float* keys = cache + 2 * layer * cache_floats;
      run_layer((int)layer, x, keys, keys + cache_floats);
    }
    norm(x, tensor(-1, "model.norm"), normed);
    keep(-1, "final_norm", normed, hidden);
    project(normed, hidden, tensor(-1, "lm_head"), logits, vocab);
    keep(-1, "logits", logits, vocab);
  }
  return lockstep_dump_close(&dump) != 0;
}
