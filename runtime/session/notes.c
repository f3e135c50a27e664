/* The caller's texts that travel with checkpoints. */
#include <stdlib.h>
#include <string.h>

#include "runtime/session/session.h"

static ap_setting *find_note(const ap_session *session, const char *name) {
  for (int64_t i = 0; i < session->notes.count; i++)
    if (strcmp(session->notes.items[i].name, name) == 0)
      return &session->notes.items[i];
  return NULL;
}

const char *ap_session_note(const ap_session *session, const char *name) {
  AP_AWAIT_TURN(session);
  const ap_setting *note = find_note(session, name);
  return note ? note->value : NULL;
}

static void release_note(ap_setting note) {
  free((char *)note.name);
  free((char *)note.value);
}

ap_status ap_session_add_note(ap_session *session, ap_setting note, ap_error *err) {
  ap_setting copy = {strdup(note.name), strdup(note.value)};
  if (copy.name && copy.value && AP_PUSH(&session->arena, &session->notes, copy))
    return AP_OK;
  release_note(copy);
  return ap_out_of_memory(err);
}

ap_status ap_session_set_note(ap_session *session, const char *name, const char *value,
                              ap_error *err) {
  AP_TAKE_TURN(session, err);
  if (value)
    AP_TRY(ap_session_add_note(session, (ap_setting){name, value}, err));
  ap_setting *earlier = find_note(session, name);
  if (!earlier || (value && earlier == &session->notes.items[session->notes.count - 1]))
    return AP_OK;
  release_note(*earlier);
  *earlier = session->notes.items[--session->notes.count];
  return AP_OK;
}

void ap_session_clear_notes(ap_session *session) {
  while (session->notes.count > 0)
    release_note(session->notes.items[--session->notes.count]);
}
