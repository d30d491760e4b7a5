/* Who holds a journal, and whether that process is alive (G3, G4). */
#ifndef TRL_OWNER_H
#define TRL_OWNER_H

#include "protocol/layout.h"

/* Shows that a handle is alive: a unique number, and a lock on that number's byte range of the
 * control file. A token is all zeros until the handle first writes, and again after a fork. */
typedef struct Token {
    Word number;
    int fd;
    uint32_t pid;
    struct Token *next; /* the list of this process's tokens */
} Token;

/* token.c. Functions that can fail return false and set errno. */
bool tokens_init(void);
bool token_acquire(Token *token, const char *control_path, Word *issued);
void token_release(Token *token);
/* Sets `*pid` to the pid of the process with token `number`, or to 0 if it has exited. */
bool token_find(const Token *own, uint64_t number, uint32_t *pid);

/* owner.c */
typedef enum { ACQUIRED, BUSY, LOOKUP_FAILED } Attempt;
/* BUSY sets `*holder` to a pid. After ACQUIRED, the same thread releases the journal. */
Attempt journal_acquire(Journal *journal, const Token *token, uint32_t *holder);
void journal_release(Journal *journal);

#endif
