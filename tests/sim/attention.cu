// Warp-specialised attention for one head of 64: a producer, and consumers that overlap softmax with both products.
// The test defines CONSUMERS, KEYS (per tile), USE_TMA, and the products multiply_qk and multiply_pv.
constexpr int STAGES = 2, TILE = KEYS * 128, ROWS = 64 * CONSUMERS;

struct Shared {
  u8 q[ROWS * 128], k[STAGES][TILE], v[STAGES][TILE];
  u64 q_full, k_full[STAGES], v_full[STAGES], k_free[STAGES], v_free[STAGES];
};

DEVICE void produce(u8* tile, int rows, const TensorMap& map, const u16* array, int first, int length, u64* full) {
  if (USE_TMA) {
    expect(full, rows * 128);
    load_box(tile, map, first, 0, full);
    return;
  }
  for (int i = threadIdx.x; i < rows * 64; i += 128) {
    u16 value = 0;
    if (first + i / 64 < length) value = array[first * 64 + i];
    *(u16*)(tile + swizzled(i / 64, i % 64 * 2)) = value;
  }
  PTX("fence.proxy.async;");
  arrive(full);
}

DEVICE void release(u64* barrier) {
  __syncwarp();
  if (threadIdx.x % 32 == 0) arrive(barrier);
}

DEVICE float exp2_fast(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

struct Consumer {
  Shared& shared;
  u8* q;
  int length;
  float scores[KEYS / 2], out[32], top[2], total[2], shrink[2];
  u32 weights[KEYS / 4];

  DEVICE void start_scores(int tile) {
    wait(&shared.k_full[tile % STAGES], tile / STAGES % 2);
    pin(scores);
    PTX("wgmma.fence.sync.aligned;");
    UNROLL for (int k = 0; k < 4; ++k)
      multiply_qk(scores, descriptor(q) + 2 * k, descriptor(shared.k[tile % STAGES]) + 2 * k, k);
    PTX("wgmma.commit_group.sync.aligned;");
  }

  DEVICE void start_output(int tile) {
    wait(&shared.v_full[tile % STAGES], tile / STAGES % 2);
    pin(out), pin(weights);
    PTX("wgmma.fence.sync.aligned;");
    UNROLL for (int k = 0; k < KEYS / 16; ++k)
      multiply_pv(out, weights + 4 * k, descriptor(shared.v[tile % STAGES]) + 128 * k, 1);
    PTX("wgmma.commit_group.sync.aligned;");
  }

  DEVICE void softmax(int tile) {
    pin(scores);
    release(&shared.k_free[tile % STAGES]);
    const float scale = 1.44269504f / 8;
    float new_top[2] = {top[0], top[1]};
    UNROLL for (int j = 0; j < KEYS / 2; ++j) {
      if (tile * KEYS + j / 4 * 8 + threadIdx.x % 4 * 2 + j % 2 >= length) scores[j] = -1e30f;
      new_top[j / 2 % 2] = fmaxf(new_top[j / 2 % 2], scores[j]);
    }
    UNROLL for (int r = 0; r < 2; ++r) {
      for (int far = 1; far < 4; far *= 2) new_top[r] = fmaxf(new_top[r], __shfl_xor_sync(~0u, new_top[r], far));
      shrink[r] = exp2_fast((top[r] - new_top[r]) * scale);
      top[r] = new_top[r];
      total[r] *= shrink[r];
    }
    UNROLL for (int j = 0; j < KEYS / 2; ++j)
      total[j / 2 % 2] += scores[j] = exp2_fast(fmaf(scores[j], scale, -top[j / 2 % 2] * scale));
  }

  DEVICE void rescale_and_pack() {
    UNROLL for (int j = 0; j < 32; ++j) out[j] *= shrink[j / 2 % 2];
    UNROLL for (int j = 0; j < KEYS / 4; ++j) weights[j] = pack_halves(scores[2 * j], scores[2 * j + 1]);
  }

  DEVICE void finish_output(int tile) {
    PTX("wgmma.wait_group.sync.aligned 0;");
    pin(out), pin(weights), pin(scores);
    release(&shared.v_free[tile % STAGES]);
  }

  // The queries' memory is reused to stage the result.
  DEVICE void store(int consumer, const TensorMap& map, u16* array, int first) {
    int thread = threadIdx.x % 128, lane = thread % 32;
    UNROLL for (int r = 0; r < 2; ++r)
      for (int far = 1; far < 4; far *= 2) total[r] += __shfl_xor_sync(~0u, total[r], far);
    sync_barrier(8 + consumer, 128);
    UNROLL for (int j = 0; j < 32; j += 4)
      asm volatile("stmatrix.sync.aligned.m8n8.x2.shared.b16 [%0], {%1, %2};"
                   :: "r"(shared_address(q + swizzled(thread / 32 * 16 + lane % 16, 4 * j))),
                      "r"(pack_halves(out[j] / total[0], out[j + 1] / total[0])),
                      "r"(pack_halves(out[j + 2] / total[1], out[j + 3] / total[1])) : "memory");
    PTX("fence.proxy.async;");
    sync_barrier(8 + consumer, 128);
    if (!USE_TMA) {
      for (int i = thread; i < 64 * 64; i += 128)
        if (first + i / 64 < length) array[first * 64 + i] = *(u16*)(q + swizzled(i / 64, i % 64 * 2));
    } else if (thread == 0) {
      store_box(map, first, 0, q);
      PTX("cp.async.bulk.commit_group;");
      PTX("cp.async.bulk.wait_group.read 0;");
    }
  }
};

KERNEL __launch_bounds__(128 * (CONSUMERS + 1), 1)
attention(MAP q_map, MAP k_map, MAP v_map, MAP o_map, const u16* q, const u16* k, const u16* v, u16* o, int length) {
  Shared& shared = *(Shared*)pool;
  int role = __shfl_sync(~0u, threadIdx.x / 128, 0), tiles = (length + KEYS - 1) / KEYS;
  if (threadIdx.x == 0) {
    asm volatile("prefetch.tensormap [%0];" :: "l"(&k_map));
    init(&shared.q_full, USE_TMA ? 1 : 128);
    for (int s = 0; s < STAGES; ++s) {
      init(&shared.k_full[s], USE_TMA ? 1 : 128), init(&shared.v_full[s], USE_TMA ? 1 : 128);
      init(&shared.k_free[s], 4 * CONSUMERS), init(&shared.v_free[s], 4 * CONSUMERS);
    }
  }
  __syncthreads();

  if (role == 0) {
    PTX("setmaxnreg.dec.sync.aligned.u32 32;");
    if (USE_TMA && !(threadIdx.x < 32 && elected())) return;
    produce(shared.q, ROWS, q_map, q, blockIdx.x * ROWS, length, &shared.q_full);
    for (int tile = 0; tile < tiles; ++tile) {
      int s = tile % STAGES, parity = tile / STAGES % 2 ^ 1;
      wait(&shared.k_free[s], parity);
      produce(shared.k[s], KEYS, k_map, k, tile * KEYS, length, &shared.k_full[s]);
      wait(&shared.v_free[s], parity);
      produce(shared.v[s], KEYS, v_map, v, tile * KEYS, length, &shared.v_full[s]);
    }
    return;
  }

  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(CONSUMERS == 3 ? 160 : 232));
  int consumer = role - 1;
  Consumer self{shared, shared.q + consumer * 64 * 128, length, {}, {}, {-1e30f, -1e30f}};
  wait(&shared.q_full, 0);
  self.start_scores(0);
  PTX("wgmma.wait_group.sync.aligned 0;");
  self.softmax(0);
  self.rescale_and_pack();

  // Consumers pass a token round, so that one multiplies while the others do their softmax.
  if (CONSUMERS > 1 && consumer == CONSUMERS - 1) arrive_barrier(1, 256);
  for (int tile = 1; tile < tiles; ++tile) {
    if (CONSUMERS > 1) sync_barrier(1 + consumer, 256);
    self.start_scores(tile);
    self.start_output(tile - 1);
    if (CONSUMERS > 1) arrive_barrier(1 + role % CONSUMERS, 256);
    PTX("wgmma.wait_group.sync.aligned 1;");
    self.softmax(tile);
    self.finish_output(tile - 1);
    self.rescale_and_pack();
  }
  self.start_output(tiles - 1);
  self.finish_output(tiles - 1);
  self.store(consumer, o_map, o, blockIdx.x * ROWS + consumer * 64);
}
