/* Every system call of the extension. Functions that can fail return false or NULL with errno. */
#ifndef TRL_OS_H
#define TRL_OS_H

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Maps `length` bytes of a file and keeps no descriptor. Fails with EBADMSG if the file has
 * fewer than `needed` bytes, which would be a SIGBUS later. */
void *os_map(const char *path, size_t needed, size_t length);
bool os_sync_page(void *address);
void os_unmap(void *address, size_t length);
/* Private memory that is zero and costs nothing until it is used. os_unmap frees it. */
void *os_allocate(size_t length);
/* Asks for huge pages, where fresh memory is about to be filled. */
void os_expect_writes(void *address, size_t length);
/* A descriptor, or -1. */
int os_memory_file(const char *name);
/* The kernel's number for the kind of file system, or 0. */
uint32_t os_file_system(const char *path);
/* Only tries. `offset` is a multiple of 2 MiB. */
void os_prefer_huge_pages(int fd, size_t offset, size_t length);

bool os_mutex_init(pthread_mutex_t *mutex);
bool os_mutex_is_intact(const pthread_mutex_t *mutex);
/* Succeeds if the mutex is free or its holder is dead. */
bool os_mutex_try(pthread_mutex_t *mutex);
void os_mutex_unlock(pthread_mutex_t *mutex);
/* Differs between builds that cannot share a mutex. */
uint64_t os_fingerprint(void);

void os_sleep_while(_Atomic uint32_t *word, uint32_t value, double seconds);
void os_wake_all(_Atomic uint32_t *word);

/* The thread takes no signals but those of its own faults. */
bool os_start_thread(pthread_t *thread, void *(*work)(void *), void *argument);

bool os_init(void);
uint64_t os_pid(void);

#endif
