// A qemu plugin that counts how often each block of code runs between a program's first two calls of getppid().
//
// A block is one of qemu's translation blocks: straight-line code that runs whole or not at all. At the second call,
// the plugin logs a line for each block that ran: how often it did, then the address of each of its instructions.
// The program must have one thread. The compiler's command line defines API_VERSION, and MARKER as getppid's number.
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

// The part of qemu's plugin interface that is used here. Debian 12 does not package its header.
struct qemu_plugin_tb;
struct qemu_plugin_insn;
size_t qemu_plugin_tb_n_insns(const struct qemu_plugin_tb*);
struct qemu_plugin_insn* qemu_plugin_tb_get_insn(const struct qemu_plugin_tb*, size_t);
uint64_t qemu_plugin_insn_vaddr(const struct qemu_plugin_insn*);
void qemu_plugin_outs(const char*);
void qemu_plugin_register_vcpu_tb_trans_cb(uint64_t, void (*)(uint64_t, struct qemu_plugin_tb*));
void qemu_plugin_register_vcpu_tb_exec_cb(struct qemu_plugin_tb*, void (*)(unsigned, void*), int, void*);
void qemu_plugin_register_vcpu_syscall_ret_cb(uint64_t, void (*)(uint64_t, unsigned, int64_t, int64_t));

const int qemu_plugin_version = API_VERSION;

struct Block {
  struct Block* next;
  uint64_t runs;
  size_t size;
  uint64_t addresses[];
};

static struct Block* blocks;
static int markers_seen;

static void on_run(unsigned cpu, void* block) { ++((struct Block*)block)->runs; }

static void on_translation(uint64_t id, struct qemu_plugin_tb* translated) {
  const size_t size = qemu_plugin_tb_n_insns(translated);
  struct Block* const block = malloc(sizeof *block + size * sizeof block->addresses[0]);
  if (!block) abort();
  *block = (struct Block){.next = blocks, .size = size};
  for (size_t i = 0; i < size; ++i) {
    block->addresses[i] = qemu_plugin_insn_vaddr(qemu_plugin_tb_get_insn(translated, i));
  }
  blocks = block;
  qemu_plugin_register_vcpu_tb_exec_cb(translated, on_run, /* reads no registers */ 0, block);
}

static void log_block(const struct Block* block) {
  char text[24];
  snprintf(text, sizeof text, "%" PRIu64, block->runs);
  qemu_plugin_outs(text);
  for (size_t i = 0; i < block->size; ++i) {
    snprintf(text, sizeof text, " %" PRIu64, block->addresses[i]);
    qemu_plugin_outs(text);
  }
  qemu_plugin_outs("\n");
}

static void on_system_call(uint64_t id, unsigned cpu, int64_t number, int64_t result) {
  if (number != MARKER) return;
  ++markers_seen;
  qemu_plugin_outs("marker\n");
  for (struct Block* block = blocks; block; block = block->next) {
    if (markers_seen == 2 && block->runs > 0) log_block(block);
    block->runs = 0;
  }
}

int qemu_plugin_install(uint64_t id, const void* info, int argc, char** argv) {
  qemu_plugin_register_vcpu_tb_trans_cb(id, on_translation);
  qemu_plugin_register_vcpu_syscall_ret_cb(id, on_system_call);
  return 0;
}
