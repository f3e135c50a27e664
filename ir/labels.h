#ifndef AP_IR_LABELS_H
#define AP_IR_LABELS_H

/* The label that ap.cross_entropy leaves out of its mean. */
enum { AP_IGNORED_LABEL = -100 };

#endif
