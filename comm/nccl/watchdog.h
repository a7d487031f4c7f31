/* A deadline for NCCL's blocking calls. Such a call cannot be interrupted, so one that outlasts its deadline
 * ends the process, with a line in the log. The coordinator then treats the shard as any other that died.
 * Arming and disarming are a few stores. One thread makes all calls. */
#pragma once

/* `what` is static, and completes "NCCL did not finish". */
void watchdog_arm(const char *what, double seconds);
void watchdog_disarm(void);
