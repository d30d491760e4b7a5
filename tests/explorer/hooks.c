/* Passes on what the extension does to shared memory. */
#include "hooks.h"

#include "fake_files.h"
#include "fake_os.h"
#include "history.h"
#include "schedule.h"
#include "scheduler.h"

void before_access(int line) { step(line); }

void after_write(const volatile void *address) {
    if (address == &files.control.commit) record_commit();
    size_t j = ((uintptr_t)address - (uintptr_t)files.control.journals) / sizeof(Journal);
    if (j < MAX_JOURNALS && address == &files.control.journals[j].owner) record_owner(j);
}

/* As on Arm. */
bool fails_spuriously(void) { return one_in(16); }

static bool is_shared(const void *address) {
    return (uintptr_t)address - (uintptr_t)&files < sizeof files;
}

void *copy_by_words(void *to, const void *from, size_t bytes, int line) {
    if (!is_shared(to) && !is_shared(from)) return memmove(to, from, bytes);
    for (size_t done = 0; done < bytes; done += sizeof(Word)) {
        step(line);
        size_t size = bytes - done < sizeof(Word) ? bytes - done : sizeof(Word);
        memmove((char *)to + done, (const char *)from + done, size);
    }
    return to;
}
