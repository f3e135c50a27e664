/* The reference tables of docs/, in Markdown, from the tables that the code itself reads. */
#ifndef AP_TOOLS_REFERENCE_TABLES_H
#define AP_TOOLS_REFERENCE_TABLES_H

#include "base/text.h"

void write_running_flags(ap_text *page);
void write_strategy_flags(ap_text *page);
void write_passes(ap_text *page);
void write_ops(ap_text *page);

#endif
